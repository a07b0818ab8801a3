// Attention to one span of keys on AMX, for up to 32 queries at a time. Its softmax is the plain span's.
#pragma once

#include "span.h"

namespace aviary::AVIARY_ISA {

class AmxSpan {
public:
    static constexpr int kQueries = 2 * amx::kRows;

    // It reads bfloat16 keys where they lie, a whole register at a time.
    static bool serves(Heads heads) { return heads.dim % kStep == 0; }

    // `sight` is what any of the queries sees. A register of values takes two blocks, so they are copied side by side.
    AmxSpan(const Span<Bfloat16Pairs>& span, Sight sight) : span_(span), width_(span.cache.heads.dim), seen_(clip(sight)) {
        thread_local Scratch scratch;
        values_ = scratch.get<uint32_t>(kSpanTokens / 2 * width_);
        const int words = span.cache.value_words();
        for (int token = seen_.begin / kStep * kStep; token < round_up(seen_.end, kStep); token += kBlockTokens) {
            const uint32_t* from = span.cache.values(span.block_at(token, seen_), span.head);
            const bool has_next = token + kSpanTokens < span.prefetch_end;
            const uint32_t* next = has_next ? span.cache.keys(span.blocks[(token + kSpanTokens) / kBlockTokens], span.head) : from - words;
            uint32_t* to = values_ + (token - span.start) / 2 * width_;
            for (int word = 0; word < words; word += kLanes) {
                __builtin_prefetch(next + word, 0, 2), __builtin_prefetch(next + words + word, 0, 2);
                store(to + word, load<Pairs>(from + word));
            }
        }
    }

    // `queries` and `partials` have room for kQueries, whatever the `height`. The sights ascend.
    void attend(const Operand* queries, const Sight* sights, int height, Partial partials) const {
        const Sight seen = clip({sights[0].begin, sights[height - 1].end}), padded{seen.begin / kStride * kStride, round_up(seen.end, kStride)};
        alignas(kCacheLine) float scores[kQueries][kScoresRow];
        alignas(kCacheLine) Operand weights[kQueries][kWeightsRow];
        const size_t query_bytes = width_ * sizeof(Operand), partial_bytes = Partial::floats(width_) * sizeof(float);
        const auto multiply = [&](amx::Source left, amx::Source right) __attribute__((always_inline)) {
            if (height > amx::kRows) return amx::multiply_square(left, right);
            amx::load<4>(left[0], left.stride), amx::load<6>(right[0], right.stride), amx::load<7>(right[1], right.stride);
            amx::multiply<0, 4, 6>(), amx::multiply<1, 4, 7>();
        };
        const auto store_sums = [&](float* to, size_t stride) __attribute__((always_inline)) {
            if (height > amx::kRows) return amx::store_sums(to, stride, amx::kRows * stride);
            amx::store<0>(to, stride), amx::store<1>(to + kLanes, stride);
        };
        for (int token = padded.begin; token < padded.end; token += kStep) {
            const uint32_t *first = keys_at(token, seen), *second = keys_at(token + kBlockTokens, seen);
            amx::clear_sums();
            for (int dim = 0; dim < width_; dim += kStep)
                multiply({queries + dim, query_bytes, amx::kRows * query_bytes}, {first + dim / 2 * kBlockTokens, amx::kRowBytes, (second - first) * sizeof *first});
            store_sums(scores[0] + token - span_.start, sizeof scores[0]);
        }
        for (int q = 0; q < height; ++q) span_.exponentiate(scores[q], padded, sights[q], seen, weights[q], partials[q]);
        for (int dim = 0; dim < width_; dim += kStep) {
            amx::clear_sums();
            for (int at = (seen.begin - span_.start) / kStep * kStep; at < seen.end - span_.start; at += kStep)
                multiply({weights[0] + at, sizeof weights[0], amx::kRows * sizeof weights[0]}, {values_ + at / 2 * width_ + dim, width_ * sizeof *values_, amx::kRowBytes});
            store_sums(partials.sums + dim, partial_bytes);
        }
    }

private:
    static constexpr int kStep = 2 * amx::kRows, kStride = Span<Bfloat16Pairs>::kStride;
    static constexpr int kScoresRow = kSpanTokens + 16, kWeightsRow = kSpanTokens + 32;  // Odd numbers of cache lines.

    Sight clip(Sight sight) const { return {std::max(sight.begin, span_.start), std::min(sight.end, span_.start + kSpanTokens)}; }
    const uint32_t* keys_at(int token, Sight seen) const { return span_.cache.keys(span_.block_at(token, seen), span_.head); }

    const Span<Bfloat16Pairs>& span_;
    int width_;
    Sight seen_;
    uint32_t* values_;
};

}  // namespace aviary::AVIARY_ISA
