"""Whole runs of a padded model, each against a twin that is not padded."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from samples import ROOT

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
from padding_helpers import FAMILIES, language_model, misaligned_matmuls, pad  # noqa: E402

pytestmark = pytest.mark.slow

IDS = torch.randint(1001, (8, 16), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
each_family = pytest.mark.parametrize("family", FAMILIES)


def step(model, optimizer, between=lambda: None):
    optimizer.zero_grad()
    loss = model(IDS, labels=IDS).loss
    between()
    loss.backward()
    optimizer.step()
    return loss.item()


def losses(model, count=3):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1)
    return [step(model, optimizer) for _ in range(count)]


def is_padded(model):
    return not misaligned_matmuls(lambda: losses(copy.deepcopy(model), 1)) & {683, 1001}


def with_checkpointing(model, is_reentrant=False):
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


@each_family
def test_no_misaligned_matmul_is_left_and_checkpoints_load_both_ways(family):
    model, twin = language_model(family), language_model(family)
    weights, _ = list(model.parameters()), pad(model)
    assert is_padded(model) and not is_padded(twin)
    assert losses(model) == pytest.approx(losses(twin), 1e-5)
    assert list(map(id, weights)) == list(map(id, model.parameters()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    twin.load_state_dict(model.state_dict())
    model.load_state_dict(twin.state_dict())


def test_the_trainer_saves_and_resumes(tmp_path):
    pytest.importorskip("accelerate")

    def train(model, folder, resume=None):
        how = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, disable_tqdm=True, **how)
        data = [{"input_ids": row, "labels": row} for row in IDS]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    pad(model := language_model())
    pad(resumed := language_model())
    expected = pytest.approx(train(language_model(), "plain"), 1e-4)
    assert train(model, "padded") == expected and is_padded(model)
    assert train(language_model(), "plain again", resume="padded") == expected
    assert train(resumed, "padded again", resume="plain") == expected
    saved = type(model).from_pretrained(tmp_path / "padded" / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "checkpointing", [None, False, True], ids=["kept", "recomputed", "reentrant"]
)
def test_pad_and_undo_are_safe_between_the_passes_and_for_a_fused_optimizer(checkpointing):
    def run(is_padded):
        model, made = language_model(), []
        if checkpointing is not None:
            with_checkpointing(model, checkpointing)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        acts = [lambda: None, lambda: made.append(pad(model)), lambda: None, lambda: made[0].undo()]
        found = [step(model, optimizer, act if is_padded else acts[0]) for act in [*acts, acts[0]]]
        assert b"analysis_utils" not in pickle.dumps(model.model.layers[0].mlp)
        return found

    assert run(True) == pytest.approx(run(False), 1e-4)


@pytest.mark.parametrize("is_first", [True, False], ids=["pad, then peft", "peft, then pad"])
def test_peft(is_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["up_proj"]))

    model, twin = language_model(), adapted(language_model())
    if is_first:
        pad(model)
    model = adapted(model)
    if not is_first:
        assert pad(model).left.reason.str.contains("peft.*Linear has a forward pass").any()
    assert losses(model) == pytest.approx(losses(twin), 1e-5)
    merged, expected = model.merge_and_unload(), twin.merge_and_unload()
    torch.testing.assert_close(merged(IDS).logits, expected(IDS).logits, **CLOSE)


@each_family
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_padded_and_has_its_own_weights(family, copied):
    padding = pad(model := language_model(family))
    other = copied(model)
    padding.undo()
    assert is_padded(other) and not is_padded(model)
    assert losses(other) == pytest.approx(losses(model), 1e-5)


@each_family
def test_autocast(family):
    model, twin = language_model(family), language_model(family)
    pad(model)
    for each in (model, twin):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            output = each(IDS, labels=IDS)
        assert output.logits.dtype == torch.bfloat16
        output.loss.backward()
    gradients = ([w.grad for w in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=2e-3)


def test_the_compiler_takes_it_as_one_graph():
    pad(model := language_model())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert losses(compiled) == pytest.approx(losses(language_model()), 1e-5)
    assert not misaligned_matmuls(lambda: losses(compiled, 1))


@each_family
def test_a_token_that_is_added_later_is_kept(family):
    padding = pad(model := language_model(family))
    model.resize_token_embeddings(1002, mean_resizing=False)
    assert model(IDS).logits.shape[-1] == 1002
    padding.undo()
    assert len(model.get_input_embeddings().weight) == model(IDS).logits.shape[-1] == 1002


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    command = [
        sys.executable,
        Path(__file__).with_name("train_on_two_ranks.py"),
        tmp_path / "store",
    ]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=loopback) for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(text.count(b"agrees") == 2 for text in printed)


def test_the_changelog_loads_a_checkpoint_with_padded_shapes(tmp_path, monkeypatch):
    trained, model = language_model("gpt2"), language_model("gpt2")
    losses(trained)
    padded = {
        name: torch.nn.functional.pad(w, [end for n in w.shape[::-1] for end in (0, -n % 64)])
        for name, w in trained.state_dict().items()
    }
    monkeypatch.chdir(tmp_path)
    torch.save(padded, "padded.pt")
    recipe = (ROOT / "CHANGELOG.md").read_text().split("```python")[1].partition("```")[0]
    exec(recipe, {"torch": torch, "model": model})
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
