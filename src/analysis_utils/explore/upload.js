// Sends each chosen file in pieces, and then their names.

const PIECE = 4 * 2 ** 20; // well under the 10 MB that Jupyter's server takes in one message

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", multiple: true });
  const button = Object.assign(document.createElement("button"), {
    className: "jupyter-widgets jupyter-button widget-button",
    textContent: "Upload",
    onclick: () => input.click(),
  });
  input.onchange = async () => {
    const files = [...input.files];
    input.value = ""; // or the same file again would be no change
    button.disabled = true;
    try {
      for (const [place, file] of files.entries()) {
        for (let offset = 0; offset === 0 || offset < file.size; offset += PIECE) {
          const piece = await file.slice(offset, offset + PIECE).arrayBuffer();
          model.send({ file: place, offset }, undefined, [piece]);
        }
      }
      if (files.length) model.send({ names: files.map((file) => file.name) });
      button.textContent = "Upload";
    } catch {
      button.textContent = "Upload failed: try again";
    }
    button.disabled = false;
  };
  el.append(button);
}

export default { render };
