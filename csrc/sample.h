// Draws a token from a row of logits without sorting the vocabulary.
#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "step.h"

namespace aviary::AVIARY_ISA {

// The fields of aviary.kernels.interface.Draw.
struct Draw {
    int row;
    float temperature;
    int top_k;
    double top_p, min_p, typical_p;
    uint64_t key;
};

class Sampler {
public:
    int draw(const float* logits, int vocabulary, const Draw& draw) {
        constexpr float kNever = -std::numeric_limits<float>::infinity();
        const auto vector_at = [&](int i) { return keep_first(load(logits + i), vocabulary - i, kNever); };
        Floats largest = splat(kNever);
        for (int i = 0; i < vocabulary; i += kLanes) largest = larger(vector_at(i), largest);
        const float most = max_of(largest);
        const auto likeliest = [&] { return int(std::find(logits, logits + vocabulary, most) - logits) % vocabulary; };
        if (draw.temperature == 0) return likeliest();

        float* weights = weights_.get<float>(vocabulary + kLanes);
        Floats sums{};
        for (int i = 0; i < vocabulary; i += kLanes) {
            const Floats weight = exp((vector_at(i) - most) / draw.temperature);
            store(weights + i, weight);
            sums += weight;
        }
        double total = sum_of(sums);

        // The tokens at or under this floor together weigh too little to reach into the nucleus.
        const float floor = draw.top_k ? 0 : std::min((1 - draw.top_p) * total / vocabulary, 0.5);
        Candidate* first = candidates_.get<Candidate>(vocabulary);
        size_t count = 0;
        for (int i = 0; i < vocabulary; ++i) {
            first[count] = {i, weights[i], weights[i]};
            count += weights[i] > floor;
        }
        if (count == 0) return likeliest();
        kept_ = {first, count};

        if (draw.top_k) {
            keep_best(draw.top_k, [](const Candidate&) { return 1.f; });
            total = mass();
        }
        if (draw.top_p < 1) keep_best(draw.top_p * total, weight_of);
        if (draw.min_p > 0) keep_from(draw.min_p);
        if (draw.typical_p < 1) keep_typical(draw.typical_p);

        return race(draw.key);
    }

private:
    struct Candidate {
        int token;
        float weight;  // 1 for the likeliest token.
        float merit;   // What the current filter ranks by.
    };

    static float weight_of(const Candidate& candidate) { return candidate.weight; }

    // Each token waits an exponential time, shortened by its weight, and the first to arrive wins.
    int race(uint64_t key) const {
        int winner = 0;
        double earliest = std::numeric_limits<double>::infinity();
        for (const Candidate& candidate : kept_) {
            uint64_t bits = key + candidate.token * 0x9e3779b97f4a7c15;  // SplitMix64.
            bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
            bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
            const double uniform = int64_t((bits ^ bits >> 31) >> 11) * 0x1p-53;
            if (uniform >= earliest * candidate.weight) continue;  // The wait is at least `uniform`.
            const double arrival = -std::log1p(-uniform) / candidate.weight;
            if (arrival < earliest) earliest = arrival, winner = candidate.token;
        }
        return winner;
    }

    double mass() const {
        double total = 0;
        for (const Candidate& candidate : kept_) total += candidate.weight;
        return total;
    }

    void keep_from(float least) {
        const auto end = std::remove_if(kept_.begin(), kept_.end(), [&](const Candidate& c) { return c.merit < least; });
        kept_ = kept_.first(end - kept_.begin());
    }

    // Keeps the fewest candidates, best first, whose sizes reach `target`, and any that tie with the last.
    template <class Size>
    void keep_best(double target, Size size) {
        Candidate* begin = selection_.get<Candidate>(kept_.size());
        Candidate* end = std::copy(kept_.begin(), kept_.end(), begin);
        while (end - begin > 1) {
            Candidate* middle = begin + (end - begin) / 2;
            std::nth_element(begin, middle, end, [](const Candidate& a, const Candidate& b) { return a.merit > b.merit; });
            double better = 0;
            for (Candidate* candidate = begin; candidate < middle; ++candidate) better += size(*candidate);
            if (better >= target) {
                end = middle;
            } else {
                target -= better;
                begin = middle;
            }
        }
        keep_from(begin->merit);
    }

    // Prefers the tokens whose surprise is nearest to the expected surprise.
    void keep_typical(double share) {
        const double total = mass();
        double expected = 0;
        for (const Candidate& candidate : kept_) expected += candidate.weight / total * std::log(candidate.weight);
        for (Candidate& candidate : kept_) candidate.merit = -std::abs(std::log(candidate.weight) - expected);
        keep_best(share * total, weight_of);
    }

    Scratch weights_, candidates_, selection_;
    std::span<Candidate> kept_;  // In token order.
};

}  // namespace aviary::AVIARY_ISA
