// The form: shows the settings that the model takes, keeps them valid, and sends them.

import { createJob, getContent } from "./api.js";
import { announce, byId, element, fromTemplate, setSource, setText } from "./dom.js";

const SHAPES = [[16, 9], [4, 3], [1, 1], [3, 4], [9, 16]];
const DEFAULT_FPS = 16;

function nearest(rule, wanted) {
  if (!rule) return Math.max(Math.round(wanted), 1);
  const steps = Math.max(Math.round((wanted - rule.first) / rule.step), 0);
  return Math.min(rule.first + steps * rule.step, rule.largest ?? Infinity);
}

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Composer {
  #form = byId("composer");
  #fields = this.#form.elements;
  #image = null;
  #shapes = [];
  #loras = new Map();
  // It changes with the form and after each answer, so a second try after a lost reply makes no second job.
  #idempotencyKey = randomKey();

  constructor(model, onCreated) {
    this.model = model;
    this.#showSettings();
    this.#showShapes();
    this.#showUpload();
    this.#showLoras();
    this.#fill(model.defaults);
    byId("defaults").onclick = () => this.#fill({ ...model.defaults, prompt: this.#fields.prompt?.value });
    this.#form.oninput = () => this.#changed();
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#submit(onCreated);
    };
    this.#form.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      event.target.dispatchEvent(new Event("change"));
      this.#form.requestSubmit();
    };
    this.#form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  }

  async reuse(job) {
    const image = job.has_input_reference ? await getContent(job, "input_reference") : null;
    this.#setImage(image && new File([image], "The job's image"));
    this.#fill(job.settings);
    this.focus();
    announce("The form now has that job's settings.");
  }

  focus() {
    (this.#fields.prompt ?? byId("generate")).focus();
  }

  #showSettings() {
    const { defaults, sizes, limits, description } = this.model;
    setText(byId("description"), description ?? "");
    byId("num_outputs").max = limits.num_outputs;
    for (const field of this.#form.querySelectorAll("[data-setting]")) {
      if (!(field.dataset.setting in defaults)) field.remove();
    }
    for (const [name, rule] of Object.entries(sizes)) {
      const input = this.#fields[name];
      if (!input) continue;
      Object.assign(input, { min: rule.first, step: rule.step, max: rule.largest ?? "" });
      input.onchange = () => {
        if (input.value) input.value = nearest(rule, input.valueAsNumber);
        this.#changed();
      };
    }
  }

  /** Valid sizes of the model's own area. Its default size stands for the shape that it is nearest to. */
  #showShapes() {
    const { defaults, sizes } = this.model;
    if (!defaults.width || !defaults.height) return;
    const side = Math.sqrt(defaults.width * defaults.height);
    for (const [across, down] of SHAPES) {
      const stretch = Math.sqrt(across / down);
      const own = [[defaults.width, defaults.height], [defaults.height, defaults.width]];
      const [width, height] = own.find(([w, h]) => Math.abs(Math.log(w / h / stretch ** 2)) < 0.1) ?? [
        nearest(sizes.width, side * stretch),
        nearest(sizes.height, side / stretch),
      ];
      const outline = element("i");
      Object.assign(outline.style, { width: `${11 * stretch}px`, height: `${11 / stretch}px` });
      const button = element("button", { type: "button", title: `${width} × ${height}` }, outline, `${across}:${down}`);
      button.onclick = () => this.#setSize(width, height);
      this.#shapes.push({ button, width, height });
      byId("shapes").append(button);
    }
  }

  #setSize(width, height) {
    if (!this.#fields.width) return;
    this.#fields.width.value = width ?? "";
    this.#fields.height.value = height ?? "";
    this.#changed();
  }

  #showUpload() {
    const zone = byId("upload");
    zone.hidden = this.model.image === "none";
    this.#setImage(null);
    if (zone.hidden) return;
    const take = (file) => {
      if (file && file.size > this.model.limits.image_bytes) {
        return setText(byId("problem"), `That image is over ${this.model.limits.image_bytes / 1e6} MB. Use a smaller one.`);
      }
      this.#setImage(file);
      // With no size, the server takes the one nearest to the image's shape.
      this.#setSize(...(file ? [] : [this.model.defaults.width, this.model.defaults.height]));
    };
    byId("image").onchange = ({ target }) => target.files.length && take(target.files[0]);
    byId("image-remove").onclick = () => {
      take(null);
      byId("image").focus();
    };
    byId("image-preview").onerror = ({ target }) => setSource(target, null);
    const receive = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      take(files[0]);
    };
    this.#form.onpaste = (event) => receive(event, event.clipboardData.files);
    this.#form.ondragleave = () => zone.classList.remove("over");
    this.#form.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.add("over");
    };
    this.#form.ondrop = (event) => {
      zone.classList.remove("over");
      receive(event, event.dataTransfer.files);
    };
  }

  #setImage(file) {
    this.#image = file;
    byId("image").value = "";
    byId("image-remove").hidden = !file;
    setSource(byId("image-preview"), file);
    setText(byId("image-name"), file?.name ?? `Start from an image${this.model.image === "optional" ? " (optional)" : ""}`);
    setText(byId("image-hint"), file ? "Cropped to the size below" : "Choose, drop or paste one");
    this.#changed();
  }

  #showLoras() {
    byId("loras").hidden = !this.model.loras.length;
    for (const lora of this.model.loras) {
      const row = fromTemplate("lora");
      const [chosen, strength] = row.querySelectorAll("input");
      setText(row.querySelector("span"), lora.name);
      strength.ariaLabel = `Strength of ${lora.name}`;
      this.#loras.set(lora, { chosen, strength });
      byId("loras").append(row);
    }
  }

  #fill(settings) {
    for (const field of this.#form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
    const options = settings.pipeline_options ?? {};
    this.#fields.pipeline_options.value = Object.keys(options).length ? JSON.stringify(options) : "";
    const named = new Map(settings.lora?.map((choice) => choice.split(":")));
    for (const [lora, { chosen, strength }] of this.#loras) {
      chosen.checked = settings.lora ? named.has(lora.name) : lora.default;
      strength.value = named.get(lora.name) ?? lora.strength;
    }
    this.#changed();
  }

  #changed() {
    const { width, height, num_frames: frames, fps } = this.#fields;
    this.#idempotencyKey = randomKey();
    setText(byId("problem"), "");
    for (const shape of this.#shapes) {
      shape.button.ariaPressed = shape.width === width.valueAsNumber && shape.height === height.valueAsNumber;
    }
    for (const { chosen, strength } of this.#loras.values()) strength.disabled = !chosen.checked;
    const seconds = frames?.valueAsNumber / (fps?.valueAsNumber || DEFAULT_FPS);
    if (frames) setText(byId("length"), seconds > 0 ? `${seconds.toFixed(1)} s` : "");
  }

  #body() {
    const body = new FormData();
    for (const { name, value } of this.#form.querySelectorAll("[name]")) {
      // To some models an empty negative prompt differs from none, so it is sent only to replace a default.
      const canBeEmpty = name === "prompt" || typeof this.model.defaults[name] === "string";
      if (value !== "" || canBeEmpty) body.append(name, value);
    }
    body.append("lora", "");
    for (const [lora, { chosen, strength }] of this.#loras) {
      if (chosen.checked) body.append("lora", `${lora.name}:${strength.valueAsNumber}`);
    }
    if (this.#image) body.append("input_reference", this.#image);
    return body;
  }

  async #submit(onCreated) {
    // Not `disabled`, which would take the keyboard's focus away.
    const button = byId("generate");
    if (button.ariaDisabled) return;
    button.ariaDisabled = true;
    setText(byId("problem"), "");
    try {
      onCreated(await createJob(this.model.kind, this.#body(), this.#idempotencyKey));
      this.#idempotencyKey = randomKey();
    } catch (error) {
      setText(byId("problem"), error.message);
    } finally {
      button.ariaDisabled = null;
    }
  }
}
