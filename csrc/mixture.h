// Sends each row through its own branches: the experts that it scores best, or its LoRA adapter.
//
// A row's results are added in the order of the branches, so they do not depend on the other rows.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "step.h"

namespace aviary::AVIARY_ISA {

struct Routing {
    Rows scores{};
    int count = 0;  // With none, rows go by their adapters.
    bool normalize = false;
};

struct Mixture {
    struct Member {
        int row;
        float weight;
    };

    // From `inputs` to `results`, by way of a buffer of its own.
    struct Branch {
        std::function<void(Step&)> first, second;
        std::vector<Member> members;
    };

    Rows x, inputs, results, out;
    Routing routing;
    std::vector<Branch> branches;

    void operator()(Step& step) {
        for (Branch& branch : branches) branch.members.clear();
        for (int row = 0; row < step.rows; ++row) {
            std::fill_n(out[row], out.width, 0.f);
            if (routing.count) route(row);
            else if (step.adapter(row) >= 0) branches[step.adapter(row)].members.push_back({row, 1});
        }
        for (const auto& [first, second, members] : branches) {
            if (members.empty()) continue;
            Step own{step.pool, step.scratch, step.batch, int(members.size())};
            const Member* member = members.data();
            own.for_each_row([&](int row) { std::copy_n(x[member[row].row], x.width, inputs[row]); });
            first(own);
            second(own);
            own.for_each_row([&](int row) {
                float* to = out[member[row].row];
                for (int i = 0; i < out.width; i += kLanes) store(to + i, load(to + i) + load(results[row] + i) * member[row].weight);
            });
        }
    }

private:
    void route(int row) {
        const float* scores = routing.scores[row];
        thread_local std::vector<int> ranked;
        ranked.resize(branches.size());
        std::iota(ranked.begin(), ranked.end(), 0);
        std::partial_sort(ranked.begin(), ranked.begin() + routing.count, ranked.end(),
                          [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
        const auto weight = [&](int rank) { return std::exp(scores[ranked[rank]] - scores[ranked[0]]); };
        float total = 0;
        for (int rank = 0; rank < (routing.normalize ? routing.count : int(ranked.size())); ++rank) total += weight(rank);
        for (int rank = 0; rank < routing.count; ++rank) branches[ranked[rank]].members.push_back({row, weight(rank) / total});
    }
};

}  // namespace aviary::AVIARY_ISA
