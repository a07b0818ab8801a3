// The pickers that choose which models answer.

import { h, iconButton, keepingFocus } from "./dom.js";
import { icon } from "./icons.js";
import * as format from "./format.js";
import { lasting } from "./storage.js";

export class Lanes {
  element = h("div", { class: "lanes" });
  #models = [];
  #ids = [];
  #drawn;

  constructor(name, least, most) {
    Object.assign(this, { name, least, most });
  }

  get chosen() {
    return this.#ids.map((id) => this.#models.find((model) => model.id === id)).filter(Boolean);
  }

  nameOf(id) {
    return format.shortName(id, this.#models.map((model) => model.id));
  }

  update(models) {
    const chatsFirst = (one, other) => (other.task === "chat") - (one.task === "chat");
    this.#models = models.filter(format.writes).sort(chatsFirst);
    if (!this.#ids.length) this.#ids = [lasting.get(`${this.name}-models`) ?? []].flat();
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
    // Drawing again would close a list that is open, so a change of state only changes the labels.
    const picture = JSON.stringify([this.#ids, served]);
    if (picture !== this.#drawn) keepingFocus(this.element, () => this.#draw(served));
    this.#drawn = picture;
    for (const option of this.element.querySelectorAll("option")) {
      const label = this.#label(this.#models[option.index]);
      if (option.text !== label) option.text = label;
    }
  }

  #draw(served) {
    this.element.replaceChildren(...this.#ids.map((id, lane) => this.#picker(id, lane)));
    const spare = served.find((id) => !this.#ids.includes(id));
    if (spare && this.#ids.length < this.most) {
      const onclick = () => this.choose([...this.#ids, spare], this.#ids.length);
      this.element.append(h("button", { type: "button", class: "quiet", onclick }, icon("add"), "Add model"));
    }
  }

  #label({ id, task, state, shares }) {
    const remarks = [shares && "alias", task === "complete" && "continues text", state !== "ready" && format.state(state)].filter(Boolean);
    return this.nameOf(id) + (remarks.length ? ` (${remarks.join(", ")})` : "");
  }

  #picker(id, lane) {
    // A model that is in another lane trades places with this one.
    const onchange = ({ target: { value } }) =>
      this.choose(this.#ids.map((each) => (each === id ? value : each === value ? id : each)), lane);
    const options = this.#models.map((model) => h("option", { value: model.id, selected: model.id === id }));
    const remove = () => this.choose(this.#ids.filter((each) => each !== id), 0);
    return h(
      "div",
      { class: "lane", "data-lane": lane },
      h("select", { "aria-label": this.most > 1 ? `Model ${lane + 1}` : "Model", title: id, onchange }, options),
      this.#ids.length > this.least && iconButton("close", `Remove model ${lane + 1}`, remove),
    );
  }
}
