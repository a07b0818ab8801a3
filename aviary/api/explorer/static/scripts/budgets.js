// How a key's or a team's month stands against its budgets.

import * as format from "./format.js";

// Returns the tokens, and the cost if there is any or a budget for it. `share` is null with no budget.
export function budgetsOf(quota) {
  const stand = (used, budget, show, words) => ({
    text: words(budget ? `${show(used)} of ${show(budget)}` : show(used)),
    share: budget ? used / budget : null,
    isSpent: Boolean(budget) && used >= budget,
  });
  const tokens = stand(quota.tokens_this_month, quota.tokens_per_month, format.count, (amount) => `${amount} tokens`);
  const cost = stand(quota.cost_this_month, quota.cost_per_month, format.cost, (amount) => `${amount} in cost`);
  return quota.cost_this_month || quota.cost_per_month ? [tokens, cost] : [tokens];
}
