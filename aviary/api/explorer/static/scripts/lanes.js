// The pickers that choose which models answer.

import { h, iconButton } from "./dom.js";
import { icon } from "./icons.js";
import { shortName, writes } from "./format.js";
import { lasting } from "./storage.js";

export class Lanes {
  element = h("div", { class: "lanes" });
  #models = [];
  #ids;
  #drawn;

  constructor(name, least, most) {
    Object.assign(this, { name, least, most });
    this.#ids = [lasting.get(`${name}-models`) ?? []].flat();
  }

  get chosen() {
    return this.#ids.map((id) => this.#models.find((model) => model.id === id)).filter(Boolean);
  }

  nameOf(id) {
    return shortName(id, this.#models.map((model) => model.id));
  }

  update(models) {
    const chatsFirst = (one, other) => (other.task === "chat") - (one.task === "chat");
    this.#models = models.filter(writes).sort(chatsFirst);
    this.#settle(this.#ids);
  }

  // Puts a model first.
  lead(id) {
    this.choose([id, ...this.#ids.filter((other) => other !== id)].slice(0, Math.max(this.#ids.length, 1)));
  }

  choose(ids, focus) {
    this.#settle(ids);
    lasting.set(`${this.name}-models`, this.#ids);
    this.element.querySelectorAll("select")[focus]?.focus();
  }

  #settle(ids) {
    const served = this.#models.map((model) => model.id);
    const kept = ids.filter((id) => served.includes(id));
    const size = Math.min(Math.max(kept.length, this.least), this.most);
    this.#ids = [...new Set([...kept, ...served])].slice(0, size);
    // Drawing again would close a list that is open.
    const picture = JSON.stringify([this.#ids, this.#models.map((model) => this.#label(model))]);
    if (picture === this.#drawn) return;
    this.#drawn = picture;
    this.element.replaceChildren(...this.#ids.map((id, lane) => this.#picker(id, lane)));
    const spare = served.find((id) => !this.#ids.includes(id));
    if (spare && size < this.most) {
      const onclick = () => this.choose([...this.#ids, spare], size);
      this.element.append(h("button", { type: "button", class: "quiet", onclick }, icon("add"), "Add model"));
    }
  }

  #label({ id, task, state }) {
    const remarks = [task === "complete" && "continues text", state !== "ready" && state].filter(Boolean);
    return this.nameOf(id) + (remarks.length ? ` (${remarks.join(", ")})` : "");
  }

  #picker(id, lane) {
    // A model that is in another lane trades places with this one.
    const onchange = ({ target: { value } }) =>
      this.choose(this.#ids.map((each) => (each === id ? value : each === value ? id : each)), lane);
    const options = this.#models.map((model) =>
      h("option", { value: model.id, selected: model.id === id }, this.#label(model)),
    );
    const remove = () => this.choose(this.#ids.filter((each) => each !== id), 0);
    return h(
      "div",
      { class: "lane", "data-lane": lane },
      h("select", { "aria-label": this.most > 1 ? `Model ${lane + 1}` : "Model", title: id, onchange }, options),
      this.#ids.length > this.least && iconButton("close", `Remove model ${lane + 1}`, remove),
    );
  }
}
