"""No secret and no home folder reaches what people share. Every secret here is made up."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES

import analysis_utils as au
from analysis_utils.cli import main
from analysis_utils.privacy import redact, redacted_names
from analysis_utils.wording import shorten

PRIVATE = FIXTURES / "private"
TAIL = "MADEUP" * 6


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (
            "https://ada:MADEUP@host/a?token=MADEUP&x=1 failed",
            "https://***@host/a?token=***&x=*** failed",
        ),
        ("postgres://ada:MADE/UP@1@host:5432/db", "postgres://***@host:5432/db"),
        ("https://MADEUP@host/repo.git", "https://***@host/repo.git"),
        ("url: /api/models?X-Amz-Signature=MADEUP.", "url: /api/models?X-Amz-Signature=***."),
        ("export HF_TOKEN=MADEUP", "export HF_TOKEN=***"),
        ("WANDB_API_KEY='MADE UP' python", "WANDB_API_KEY='***' python"),
        ("DEVELOPER_TOKEN: MADEUP", "DEVELOPER_TOKEN: ***"),
        ("{'api_key': 'MADEUP', 'm': 8}", "{'api_key': '***', 'm': 8}"),
        (r"{\"clientSecret\": \"MADEUP\"}", r"{\"clientSecret\": \"***\"}"),
        ("os.environ['AWS_ACCESS_KEY_ID'] = 'MADEUP'", "os.environ['AWS_ACCESS_KEY_ID'] = '***'"),
        ("train.py --hf-token MADEUP --lr 1", "train.py --hf-token *** --lr 1"),
        ("['train.py', '--password', 'MADEUP']", "['train.py', '--password', '***']"),
        ("curl -H 'Authorization: Bearer MADEUP' x", "curl -H 'Authorization: ***' x"),
        (f"Invalid user token hf_{TAIL}.", "Invalid user token ***."),
        (f"sk-proj-{TAIL} and ghp_{TAIL}", "*** and ***"),
        ('File "/home/MADEUP/train.py", line 3', 'File "~/train.py", line 3'),
        ("PATH=/usr/bin:/gpfs/home1/MADEUP/bin:/Users/MADEUP", "PATH=/usr/bin:~/bin:~"),
        ("['curl', '-u', 'ada:MADEUP', 'x']", "['curl', '-u', '***', 'x']"),
        (
            "password=SecretStr('MADEUP') api_keys=['A', 'B']",
            "password=SecretStr(***) api_keys=[***]",
        ),
        ("[(b'x-api-key', b'MADEUP')]", "[(b'x-api-key', b'***')]"),
        (r"https:\/\/ada:MADEUP@host", r"https:\/\/***@host"),
        ("aws_secret_access_key ........ MADEUP", "aws_secret_access_key ........ ***"),
        ("HF_TOKEN_WRITE=MADEUP wandb_key=MADEUP123", "HF_TOKEN_WRITE=*** wandb_key=***"),
        ("docker login -u ada -p MADEUP host", "docker login -u ada -p *** host"),
        ("Incorrect API key provided: MADEUP", "Incorrect API key provided: ***"),
        ("/users/ada/x /fsx/home-ada/x /home/lab/a/ada/x /home/ada/a/x", "~/x ~/x ~/x ~/a/x"),
        ("/home1/09123/ada/x /afs/site/user/a/ada/x /u/ada/x /sailhome/ada/x", "~/x ~/x ~/x ~/x"),
        (
            "{'name': 'WANDB_API_KEY', 'value': 'MADEUP'}",
            "{'name': 'WANDB_API_KEY', 'value': '***'}",
        ),
        ("proxy ada:MADEUP@proxy.host:8080", "proxy ***@proxy.host:8080"),
        (rf"'token\nhf_{TAIL}\n/home/ada/a.pt'", r"'token\n***\n~/a.pt'"),
        ("api_key: str = 'MADEUP'", "api_key: str = '***'"),
        (
            "aws configure set aws_secret_access_key MADEUP",
            "aws configure set aws_secret_access_key ***",
        ),
        (r"C:\Users\Made Up\train.py", r"~\train.py"),
    ],
)
def test_what_is_removed(text, kept):
    assert redact(text) == kept == redact(kept)


@pytest.mark.parametrize(
    "text",
    [
        "time_to_first_token=0.3 seconds_per_token: 2 max_tokens=512 pad_token_id: 0",
        "These times end at the first token: ttft",
        "HF_TOKEN is not set",
        "It begins 'password:' Expected a job's log",
        "Invalid token: expired, num_token=16 query_key=fused store_based_barrier_key:1",
        "KeyError: 'input_ids' in the forward pass: layer 3",
        "https://host/home/page and https://host:8000/v1/users/7 by ada@host",
        "sk_learn_is_a_long_name_without_any_digit /usr/lib/python3/torch/nn.py",
        "WorkNCCL(SeqNum=610, OpType=ALLREDUCE, Timeout(ms)=600000)",
    ],
)
def test_what_stays(text):
    assert redact(text) == text


@given(st.integers(1, 80), st.sampled_from(["https://ada:{}@host", "MY_KEY={}", "hf_{}"]))
def test_no_cut_leaves_part_of_a_secret(width, form):
    assert "MAD" not in shorten("error at " + form.format(TAIL), width)


@given(st.sets(st.from_regex(r"https://(a:[a-c]{1,2}@)?h/[ab](\?k=[a-z]{1,3})?", fullmatch=True)))
def test_texts_that_differ_stay_apart(texts):
    clean = redacted_names(texts)
    assert len({clean.get(text, text) for text in texts}) == len(texts)
    assert not redacted_names(clean.values())


@pytest.mark.parametrize("name", ["token_in_error.log", "url_keys.csv", "dumps_with_home_path"])
def test_nothing_made_from_a_run_holds_its_secrets(name, tmp_path):
    run = au.load(PRIVATE / name)
    run.save(tmp_path / "tidy.parquet")
    saved = au.load(tmp_path / "tidy.parquet")
    texts = [json.dumps(au.analyse(run).summary), run.table.to_csv(), str(saved.context)]
    texts.append((tmp_path / "tidy.parquet").read_bytes().decode("latin-1"))
    assert "***" in texts[0] or "~/" in texts[0]
    assert not [text for text in texts if "MADEUP" in text or "USERNAME" in text]


@pytest.mark.slow
def test_nor_does_a_batch(tmp_path):
    runs = [PRIVATE / "first_line.log", PRIVATE / "token_in_error.log", "/home/USERNAME/x.log"]
    result = CliRunner().invoke(main, ["batch", *map(str, runs), "-o", str(tmp_path)])
    pages = "".join(page.read_text() for page in tmp_path.glob("*.html"))
    assert result.exit_code == 2 and "HF_TOKEN=***" in pages and "https://***@" in pages
    assert "MADEUP" not in pages and "USERNAME" not in pages


def requests(column, milliseconds):
    rows = [(name, ms + i % 7) for name, ms in milliseconds.items() for i in range(40)]
    return au.load(pd.DataFrame(rows, columns=[column, "latency_ms"]), group=column)


@pytest.mark.parametrize(
    ("column", "form"),
    [("url", "https://h/v1?key={}"), ("api_key", "{}"), ("API Key", "{}"), ("model", "/home/{}/m")],
)
def test_groups_that_differ_only_in_a_secret_stay_apart_and_match_across_runs(column, form):
    a, b, c = (form.format(f"MADEUP{letter}") for letter in "abc")
    before, after = requests(column, {a: 100, b: 200}), requests(column, {b: 200, c: 400})
    assert au.compare(before, requests(column, {a: 200})).has_fault
    assert before.table.group.nunique() == 2 and "MADEUP" not in before.table.to_csv()
    assert before.table.group.iloc[-1] == after.table.group.iloc[0] != before.table.group.iloc[0]


def test_a_price_is_found_under_either_spelling():
    run = au.load(PRIVATE / "url_keys.csv")
    for name in ("https://example.invalid/a?key=MADEUP4", run.table.group[0]):
        groups = au.analyse(run, price={name: 2}).groups
        assert groups.cost_per_thousand.notna().sum() == 1


def test_a_columns_name_is_cleaned_before_it_becomes_an_operation(write):
    text = "m,n,k,/home/ada/a_ms,/home/eve/a_ms\n512,512,512,1.5,2.5\n"
    table = au.load(write(text)).table
    assert table.seconds.tolist() == pytest.approx([1.5e-3, 2.5e-3]) and table.op.nunique() == 2
    assert not table.op.str.contains("ada|eve").any()
