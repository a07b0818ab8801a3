// Numbers and names, as they are shown.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const seconds = (time) => (time < 1 ? `${Math.round(time * 1000)} ms` : `${time.toFixed(1)} s`);
export const speed = (rate) => (rate < 100 ? rate.toFixed(1) : count(Math.round(rate)));
// Prices have no currency, and a request may cost far less than a hundredth.
export const cost = (amount) =>
  amount.toLocaleString("en", amount > 0 && amount < 1 ? { maximumSignificantDigits: 3 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });

const MOMENT = new Intl.DateTimeFormat(undefined, { year: "numeric", month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short" });
export const moment = (text) => MOMENT.format(new Date(text));

export function bytes(size) {
  return size < 1e9 ? `${(size / 1e6).toFixed(size < 1e7 ? 1 : 0)} MB` : `${(size / 1e9).toFixed(1)} GB`;
}

// Drops the owner from an id, unless that is what tells it from another.
export function shortName(id, ids) {
  const tail = (each) => each.split("/").at(-1) || each;
  return ids.some((other) => other !== id && tail(other) === tail(id)) ? id : tail(id);
}

const STATES = { idle: "asleep", parked: "asleep" };
export const state = (name) => STATES[name] ?? name;

export const excerpt = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

export const writes = (model) => ["chat", "complete"].includes(model.task ?? "chat");
