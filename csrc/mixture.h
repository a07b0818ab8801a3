// Sends each row through its own branches: the experts that it scores best, or its LoRA adapter.
//
// A row's results are added in the order of the branches, so they do not depend on the other rows.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "rowwise.h"

namespace aviary::AVIARY_ISA {

// The fields of aviary.kernels.interface.Routing.
struct Routing {
    Rows scores{};
    int count = 0;  // With none, rows go by their adapters.
    bool normalize = false, sigmoid = false;
    const float *biases = nullptr, *gains = nullptr;
    int groups = 1, kept_groups = 1;
    bool weighs_inputs = false;
    int first = 0;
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
            own.for_each_row([&](int row) {
                const float gain = routing.weighs_inputs ? member[row].weight : 1;
                for (int i = 0; i < x.width; i += kLanes) store(inputs[row] + i, load(x[member[row].row] + i) * gain);
            });
            first(own);
            second(own);
            own.for_each_row([&](int row) {
                float* to = out[member[row].row];
                const float gain = routing.weighs_inputs ? 1 : member[row].weight;
                for (int i = 0; i < out.width; i += kLanes) store(to + i, load(to + i) + load(results[row] + i) * gain);
            });
        }
    }

private:
    using Ranked = std::vector<std::pair<float, int>>;  // Scores negated, so that the best sort first.

    void route(int row) {
        const float* scores = routing.scores[row];
        const int experts = routing.scores.width;
        const float most = *std::max_element(scores, scores + experts);
        const auto weight = [&](int expert) { return routing.sigmoid ? 1 / (1 + std::exp(-scores[expert])) : std::exp(scores[expert] - most); };
        thread_local Ranked ranked;
        ranked.clear();
        for (int expert = 0; expert < experts; ++expert)
            ranked.emplace_back(-orderable(routing.biases ? weight(expert) + routing.biases[expert] : scores[expert]), expert);
        if (routing.kept_groups < routing.groups) keep_best_groups(ranked);
        std::partial_sort(ranked.begin(), ranked.begin() + routing.count, ranked.end());
        float total = routing.sigmoid && !routing.normalize ? 1 : 1e-20f;
        for (int rank = 0; rank < (routing.normalize ? routing.count : routing.sigmoid ? 0 : experts); ++rank) total += weight(ranked[rank].second);
        for (int rank = 0; rank < routing.count; ++rank) {
            const int expert = ranked[rank].second;
            if (size_t(expert - routing.first) < branches.size())
                branches[expert - routing.first].members.push_back({row, weight(expert) / total * (routing.gains ? routing.gains[expert] : 1)});
        }
    }

    // A group is as good as its two best experts.
    void keep_best_groups(Ranked& ranked) const {
        const int size = ranked.size() / routing.groups;
        Ranked groups;
        for (int first = 0; first < routing.groups * size; first += size) {
            std::partial_sort(&ranked[first], &ranked[first] + std::min(size, 2), &ranked[first] + size);
            groups.emplace_back(orderable(ranked[first].first + ranked[first + (size > 1)].first), first);
        }
        std::sort(groups.begin(), groups.end());
        for (int rank = routing.kept_groups; rank < routing.groups; ++rank) {
            for (int i = 0; i < size; ++i) ranked[groups[rank].second + i].first = INFINITY;
        }
    }
};

}  // namespace aviary::AVIARY_ISA
