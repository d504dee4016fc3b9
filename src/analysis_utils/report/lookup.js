// Turns each table that carries its whole data into one to search, sort and download.

async function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const source = await unpacked(document.querySelector("#datatables").dataset.source);
const library = await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
const DataTable = library.jQuery.fn.dataTable;

const shown = {
  text: DataTable.util.escapeHtml,
  size: (value) => value.toLocaleString("en"),
  number: (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 }),
  percent: (value) => `${(100 * value).toFixed(value < 0.0995 ? 1 : 0)}%`,
  factor: (value) => `${value.toFixed(2)}×`,
};

// A spreadsheet must not take a text for a formula.
const saved = (value) => (typeof value === "string" ? value.replace(/^[=+\-@\t\r]/, "'$&") : (value ?? ""));

// A shape in any spelling that a report or the command uses, as terms such as "m=8192".
function withNamedSizes(query) {
  const named = (batch, m, n, k) => ` ${batch ? `batch=${batch}` : ""} m=${m} n=${n} k=${k} `;
  return query
    .replace(/,(?=\d{3}\b)/g, "")
    .replace(/(?<=\d) *[x×*] *(?=[\d(])/g, "x")
    .replace(/(?:(\d+)x)?\((\d+)x(\d+)\) *@ *\(\d+x(\d+)\)/, (_, batch, m, k, n) => named(batch, m, n, k))
    .replace(/\b(?:(\d+)x)?(\d+)x(\d+)x(\d+)\b/, (_, batch, m, n, k) => named(batch, m, n, k))
    .replace(/ *= */g, "=")
    .replace(/ in /g, " ");
}

// A row must match every term: "k=198" one size, "50,257" any size, and a word any text.
function matcher(query, columns) {
  const places = (kind) => columns.flatMap((column, i) => (column.kind === kind ? [i] : []));
  const [sizes, texts] = [places("size"), places("text")];
  const terms = withNamedSizes(query.toLowerCase()).split(/[\s,]+/);
  const tests = terms.filter(Boolean).map((term) => {
    const [, name, digits] = term.match(/^(?:(\w+)=)?(\d+)$/) ?? [];
    const among = sizes.filter((i) => !name || columns[i].name === name);
    if (digits && among.length) return (row) => among.some((i) => row[i] === Number(digits));
    if (term === "batch=1") return () => true;
    // Repeated layers are listed once, as in layers.*.mlp.
    const spellings = [term, term.replace(/(?<=\.)\d+(?=\.)/g, "*")];
    return (row) => texts.some((i) => spellings.some((word) => row[i].toLowerCase().includes(word)));
  });
  return (_, row) => tests.every((test) => test(row));
}

for (const holder of document.querySelectorAll("[data-lookup]")) {
  const { columns, rows, example } = JSON.parse(await unpacked(holder.dataset.lookup));
  const search = Object.assign(document.createElement("input"), {
    type: "search",
    placeholder: `Search, as in ${example}`,
    ariaLabel: "Search",
  });
  holder.replaceChildren(document.createElement("table"));
  const table = new DataTable(holder.firstChild, {
    data: rows,
    order: [],
    autoWidth: false,
    columns: columns.map(({ name, kind }) => ({
      title: shown.text(name),
      type: kind === "text" ? "string" : "num",
      searchable: false,
      render: (value, use) => (use !== "display" || value === null ? (value ?? "") : shown[kind](value)),
      createdCell: (cell) => {
        cell.dataset.label = name;
        cell.classList.toggle("long", /\S{24}/.test(cell.textContent));
      },
    })),
    language: { zeroRecords: "No row has that. A size must be given in full." },
    layout: {
      topStart: search,
      topEnd: {
        buttons: [{
          extend: "csv",
          text: "Download CSV",
          filename: "shapes",
          // Gathering the cells one by one would take half a minute for 100,000 rows.
          exportOptions: {
            rows: [],
            customizeData: (csv) => {
              csv.body = table.rows({ search: "applied" }).data().toArray().map((row) => row.map(saved));
            },
          },
        }],
      },
    },
  });
  search.oninput = DataTable.util.debounce(() => table.search(matcher(search.value, columns)).draw(), 150);
}
