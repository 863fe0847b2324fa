// Draws the OpenAPI description.

import { byId, element, setText } from "./dom.js";

const specification = await (await fetch("openapi.json")).json();
const nameOf = (reference) => reference.split("/").at(-1);

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).join(" | ");
  if (schema.type === "array") return `${typeOf(schema.items)}[]`;
  return schema.format === "binary" ? "file" : schema.type;
}

function table(title, fields) {
  const row = ([name, schema]) => {
    const cells = [element("code", {}, name), typeOf(schema), schema.description ?? ""];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  };
  return fields.length ? [element("h3", {}, title), element("table", {}, ...fields.map(row))] : [];
}

function fieldsOf(holder) {
  const schema = holder?.content?.["application/json"]?.schema ?? {};
  return Object.entries((schema.$ref ? specification.components.schemas[nameOf(schema.$ref)] : schema).properties ?? {});
}

setText(byId("summary"), specification.info.description);
let section = null;
for (const [path, operations] of Object.entries(specification.paths)) {
  for (const [method, operation] of Object.entries(operations)) {
    if (section !== operation.tags[0]) byId("reference").append(element("h2", {}, (section = operation.tags[0])));
    const heading = [element("b", {}, method.toUpperCase()), element("code", {}, path), element("span", {}, operation.description)];
    byId("reference").append(
      element(
        "details",
        {},
        element("summary", {}, ...heading),
        ...table("Parameters", (operation.parameters ?? []).map((given) => [`${given.name} (${given.in})`, given.schema])),
        ...table("Body, as JSON or a multipart form", fieldsOf(operation.requestBody)),
        ...table("Reply", fieldsOf(operation.responses[200])),
      ),
    );
  }
}
