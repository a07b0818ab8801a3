// Attention to one span of a cache in fixed point, for AVX2. It does what span.h does, with 16-bit integers.
//
// A query, and then its weights, are rounded with one unit each. The products' sums are exact.
#pragma once

#include "crossed.h"
#include "product.h"
#include "span.h"

namespace aviary::AVIARY_ISA {

// Rounds `count` values, so that they fit 16 bits and their sum with any cached values fits 32. Returns their unit.
AVIARY_INLINE float round_operands(const float* values, int count, Floats largest, Floats total, void* to) {
    const float least = std::max({sum_of(total) / (0x1.fp30f / FixedPairs::kLargest), max_of(largest) / 32767, 1e-35f});
    const float unit = least == least ? power_of_two_from(splat(least))[0] : least;  // A NaN stays one.
    for (int i = 0; i < count; i += 2 * kLanes)
        store(static_cast<int16_t*>(to) + i, round_to_shorts(load(values + i) * (1 / unit), load(values + i + kLanes) * (1 / unit)));
    return unit;
}

template <class Format>
class FixedSpan {
public:
    // A query's room holds a float for each dimension. It gets the rounded query, and at its end the unit.
    static void prepare_query(const float* query, Heads heads, float scale, float* room) {
        const int width = heads.padded_dim();
        Floats largest{}, total{};
        for (int i = 0; i < width; i += kLanes) {
            const Floats values = i < heads.dim ? keep_first(load(query + i), heads.dim - i, 0) : Floats{};
            store(room + i, values), largest = larger(size_of(values), largest), total += size_of(values);
        }
        room[width - 1] = round_operands(room, width, largest, total, room) * scale;
    }

    // `seen` covers all the queries that will come.
    FixedSpan(const Span<Format>& span, Sight seen) : span_(span), width_(span.cache.heads.padded_dim()) {
        const auto& cache = span.cache;
        seen = within(seen);
        for (int token = seen.begin / kBlockTokens * kBlockTokens; token < seen.end; token += kBlockTokens) {
            const int block = span.blocks[(span.start + token) / kBlockTokens], later = span.start + token + kSpanTokens;
            pages_[token / kBlockTokens] = cache.keys(block, span.head);
            for (int i = 0; i < kBlockTokens; i += kLanes) {
                store(key_units_ + token + i, load(cache.key_units(block, span.head) + i));
                const Ints position = lane_numbers() + (token + i);  // Another owner may have left anything in the rest.
                store(value_units_ + token + i, (position >= seen.begin) & (position < seen.end) ? load(cache.value_units(block, span.head) + i) : Floats{});
            }
            if (later < span.prefetch_end) fetch<2 * kCacheLine>(reinterpret_cast<const char*>(cache.key_units(span.blocks[later / kBlockTokens], span.head)));
        }
    }

    template <int Height>
    void attend(const float* queries, const Sight* sights, Partial partials) const {
        const Sight seen = within({sights[0].begin, sights[Height - 1].end});
        const Sight paged = padded_to(seen, kBlockTokens), padded = padded_to(seen, kAbreast * kLanes);
        alignas(kCacheLine) float scores[Height][kRow];
        alignas(kCacheLine) uint32_t weights[Height][kRow / 2];
        float units[Height];
        span_.is_cold ? score<Height, true>(queries, paged, scores[0]) : score<Height, false>(queries, paged, scores[0]);
        for (int q = 0; q < Height; ++q) partials[q].power() = find_power(scores[q], padded, within(sights[q]), units[q] = queries[(q + 1) * width_ - 1]);
        Floats largest[Height], total[Height];
        for (int q = 0; q < Height; ++q) exponentiate(scores[q], padded, units[q], partials[q], largest[q], total[q]);
        for (int q = 0; q < Height; ++q) units[q] = round_operands(scores[q] + padded.begin, padded.end - padded.begin, largest[q], total[q], weights[q] + padded.begin / 2);
        span_.is_cold ? weigh<Height, true>(weights[0], units, paged, partials) : weigh<Height, false>(weights[0], units, paged, partials);
    }

private:
    static constexpr int kRow = kSpanTokens + 16, kVectors = 2, kAbreast = 4;

    static Sight padded_to(Sight sight, int multiple) { return {sight.begin / multiple * multiple, round_up(sight.end, multiple)}; }

    // Counted from the span's start.
    Sight within(Sight sight) const { return {std::max(sight.begin - span_.start, 0), std::min(sight.end - span_.start, kSpanTokens)}; }

    template <int Height>
    AVIARY_INLINE static void accumulate(Ints (&sums)[Height][kVectors], const void* operands, size_t stride, const uint32_t* cached) {
        accumulate_shorts(sums, static_cast<const uint32_t*>(operands), stride, [&](int v) { return load<Shorts>(cached + v * kLanes); });
    }

    // The scores lack their query's unit. A cold span fetches its values meanwhile.
    template <int Height, bool Cold>
    [[gnu::noinline]] void score(const float* queries, Sight paged, float* scores) const {
        const size_t words = span_.cache.key_words(), stride = width_;
        for (int token = paged.begin; token < paged.end; token += kBlockTokens) {
            Ints sums[Height][kVectors] = {};
            const float* operands = queries;
            const uint32_t *keys = pages_[token / kBlockTokens], *end = keys + words;
            do {
                if constexpr (Cold) __builtin_prefetch(keys + words, 0, 2);
                accumulate(sums, operands++, stride, keys);
            } while ((keys += kBlockTokens) < end);
            AVIARY_UNROLL for (int q = 0; q < Height; ++q) {
                AVIARY_UNROLL for (int v = 0; v < kVectors; ++v)
                    store(scores + q * kRow + token + v * kLanes, __builtin_convertvector(sums[q][v], Floats) * load(key_units_ + token + v * kLanes));
            }
        }
    }

    // Hides what the query may not see. Returns the whole power of two that is nearest its largest weight.
    AVIARY_INLINE float find_power(float* scores, Sight padded, Sight own, float& unit) const {
        if (const float cap = span_.softcap * kLog2E) {
            for (int i = padded.begin; i < padded.end; i += kLanes) store(scores + i, cap - 2 * cap / (exp(load(scores + i) * (unit * 2 / cap)) + 1.f));
            unit = 1;
        }
        std::fill(scores + padded.begin, scores + std::max(own.begin, padded.begin), -INFINITY);
        std::fill(scores + own.end, scores + padded.end, -INFINITY);
        Floats most = splat(-INFINITY);
        for (const float* at = scores + padded.begin; at < scores + padded.end; at += kAbreast * kLanes)
            most = larger(larger(larger(load(at), load(at + kLanes)), larger(load(at + 2 * kLanes), load(at + 3 * kLanes))), most);
        return std::max(Partial::kNoPower, max_of(most) * unit) + kRounder - kRounder;
    }

    // Turns scores into weights times their values' units, and finds the largest of those and their total.
    AVIARY_INLINE void exponentiate(float* scores, Sight padded, float unit, Partial partial, Floats& largest, Floats& total) const {
        const float power = partial.power();
        const Floats rounder = splat(kRounder - power), factor = splat(unit);
        Floats weights{}, most{}, sum{};
        // 2^x is 2^n * 2^r, with |r| <= 1/2. Each is a long chain of steps, so several go side by side.
        for (int i = padded.begin; i < padded.end; i += kAbreast * kLanes) {
            Floats shifted[kAbreast], r[kAbreast], series[kAbreast];
            AVIARY_UNROLL for (int v = 0; v < kAbreast; ++v) shifted[v] = mul_add(load(scores + i + v * kLanes), factor, rounder);
            AVIARY_UNROLL for (int v = 0; v < kAbreast; ++v) r[v] = mul_add(load(scores + i + v * kLanes), factor, rounder - shifted[v]), series[v] = splat(9.5701019e-3f);
            AVIARY_UNROLL for (float term : {5.5917860e-2f, 2.4024745e-1f, 6.9312182e-1f, 9.9999926e-1f}) {
                AVIARY_UNROLL for (int v = 0; v < kAbreast; ++v) series[v] = mul_add(series[v], r[v], splat(term));
                AVIARY_UNROLL for (int v = 0; v < kAbreast; ++v) compute_now(series[v]);
            }
            AVIARY_UNROLL for (int v = 0; v < kAbreast; ++v) {
                const Floats weight = shifted[v] > kRounder - 64 ? (Floats)((Pairs)series[v] + ((Pairs)shifted[v] << 23)) : Floats{};
                const Floats scaled = weight * load(value_units_ + i + v * kLanes);
                store(scores + i + v * kLanes, scaled);
                weights += weight, sum += scaled, most = larger(scaled, most);
            }
        }
        store(partial.weights(), weights);
        largest = most, total = sum;
    }

    // A cold span fetches the next one's keys meanwhile, in the order that they lie in.
    template <int Height, bool Cold>
    [[gnu::noinline]] void weigh(const uint32_t* weights, const float* units, Sight paged, Partial partials) const {
        constexpr int kPairs = kBlockTokens / 2, kStep = kVectors * kLanes;
        const size_t words = span_.cache.key_words(), width = width_;
        const uint32_t *next = pages_[paged.begin / kBlockTokens], *next_end = next;
        int later = span_.start + kSpanTokens;
        for (size_t dim = 0; dim < width; dim += kStep) {
            Ints sums[Height][kVectors] = {};
            for (int token = paged.begin; token < paged.end; token += kBlockTokens) {
                if (Cold && next >= next_end && later < span_.prefetch_end) {
                    next = span_.cache.keys(span_.blocks[later / kBlockTokens], span_.head);
                    next_end = next + words, later += kBlockTokens;
                }
                const uint32_t *values = pages_[token / kBlockTokens] + words + dim, *operands = weights + token / 2;
                AVIARY_UNROLL for (int pair = 0; pair < kPairs; ++pair, values += width) {
                    if constexpr (Cold) __builtin_prefetch(next + pair * kStep, 0, 2);
                    accumulate(sums, operands + pair, kRow / 2, values);
                }
                if (Cold && next < next_end) next += kPairs * kStep;
            }
            AVIARY_UNROLL for (int q = 0; q < Height; ++q) {
                AVIARY_UNROLL for (int v = 0; v < kVectors; ++v) store(partials[q].sums + dim + v * kLanes, __builtin_convertvector(sums[q][v], Floats) * units[q]);
            }
        }
    }

    const Span<Format>& span_;
    int width_;
    const uint32_t* pages_[kSpanTokens / kBlockTokens];
    alignas(kCacheLine) float key_units_[kSpanTokens], value_units_[kSpanTokens] = {};
};

}  // namespace aviary::AVIARY_ISA
