// Attention of a few queries to one span of keys.
//
// Spans begin at fixed positions. Each has a softmax of its own, and a query's spans are merged first to
// last. Keys that a query may not see add exact zeros. So its result depends neither on the queries beside
// it, nor on which thread took which span.
#pragma once

#include <limits>

#include "amx.h"
#include "kv_cache.h"

namespace aviary::AVIARY_ISA {

constexpr int kSpanTokens = 256;
constexpr float kLog2E = 1.44269504f;  // Scores are in base 2.

// One query's softmax over some keys, before the division: weighted values, then a vector that adds up to
// the weights, then the whole power of two that both have been divided by.
struct Partial {
    static constexpr float kNoPower = -0x1p21f;

    float* sums;
    int width;

    static constexpr int floats(int width) { return width + 2 * kLanes; }
    Partial operator[](size_t index) const { return {sums + index * floats(width), width}; }
    float* weights() const { return sums + width; }
    float& power() const { return sums[width + kLanes]; }

    void clear() const {
        std::fill_n(sums, width + kLanes, 0.f);
        power() = kNoPower;
    }

    void assign(Partial other) const { std::copy_n(other.sums, floats(width), sums); }

    AVIARY_INLINE void merge(Partial later) const {
        const float most = std::max(power(), later.power());
        const Floats own = two_to(power() - most), other = two_to(later.power() - most);
        for (int i = 0; i <= width; i += kLanes) store(sums + i, mul_add(load(later.sums + i), other, load(sums + i) * own));
        power() = most;
    }

    // A sink is one more score, with no value.
    void finish(float* to, int count, const float* sink) const {
        const float share = 1 / (sum_of(load(weights())) + (sink ? std::exp2(*sink * kLog2E - power()) : 0));
        for (int i = 0; i < count; ++i) to[i] = sums[i] * share;
    }

private:
    AVIARY_INLINE static Floats two_to(float whole) { return (Floats)(uint32_t(int(whole > -127 ? whole : -127) + 127) << 23 | Pairs{}); }
};

// The positions that a query sees.
struct Sight {
    int begin, end;
};

template <class Format>
struct Span {
    using Word = typename Format::Word;

    const KvCache<Format>& cache;
    const int32_t* blocks;  // The sequence's.
    int head;
    int start;
    float softcap;  // 0 is none.
    // Whether the pages are yet to come from memory, and where the keys that should follow them end.
    bool is_cold;
    int prefetch_end;

    // `queries` are scaled, and their sights ascend.
    template <int Height>
    void attend(const Operand* queries, const Sight* sights, Partial partials) const {
        const int begin = std::max(sights[0].begin, start), end = std::min(sights[Height - 1].end, start + kSpanTokens);
        const Sight padded{begin / kStride * kStride, round_up(end, kStride)};
        alignas(kCacheLine) float scores[Height][kRow];
        alignas(kCacheLine) Operand weights[Height][kRow];
        for (int token = padded.begin; token < end; token += tile_vectors(Height) * kLanes)
            score<Height>(queries, token, {begin, end}, scores[0] + token - start);
        for (int q = 0; q < Height; ++q) exponentiate(scores[q], padded, sights[q], {begin, end}, weights[q], partials[q]);
        const int width = cache.heads.padded_dim(), step = tile_vectors(Height) * kLanes;
        int dim = 0;
        for (; dim + step <= width; dim += step) weigh<Height, tile_vectors(Height)>(weights[0], {begin, end}, dim, partials);
        if (dim < width) weigh<Height, 2>(weights[0], {begin, end}, dim, partials);
    }

private:
    friend class AmxSpan;

    static constexpr int kStride = kTileVectors * kLanes;
    static constexpr bool kSumsRounded = kHasDots && !kHasAmx && !Format::kScaled;  // Intel's vector product is slow.
    static constexpr float kModerateScore = 56;
    static constexpr int kRow = kSpanTokens + 32;
    static constexpr float kNever = -std::numeric_limits<float>::infinity();

    // Padding takes the nearest block that is seen. The others may not be the sequence's own.
    int block_at(int token, Sight seen) const { return blocks[unsigned(std::clamp(token, seen.begin, seen.end - 1)) / kBlockTokens]; }

    template <int Height>
    [[gnu::noinline]] void score(const Operand* queries, int token, Sight seen, float* scores) const {
        constexpr int kVectors = tile_vectors(Height);
        Floats sums[Height][kVectors] = {};
        const Word* keys[kVectors];
        AVIARY_UNROLL for (int v = 0; v < kVectors; ++v) {
            const int within = v * kLanes % kBlockTokens;
            keys[v] = within ? keys[v - within / kLanes] + within : cache.keys(block_at(token + v * kLanes, seen), head) + token % kBlockTokens;
        }
        const size_t words = cache.key_words(), stride = cache.heads.padded_dim();
        const auto multiply = [&]<bool Prefetch>() {
            for (size_t at = 0; at < words; at += kBlockTokens, queries += 2) {
                AVIARY_UNROLL for (int v = 0; Prefetch && v < kVectors; v += kBlockTokens / kLanes) __builtin_prefetch(keys[v] + words + at, 0, 2);
                accumulate<Format>(sums, queries, stride, [&](int v) { return keys[v] + at; });
            }
        };
        is_cold ? multiply.template operator()<true>() : multiply.template operator()<false>();
        AVIARY_UNROLL for (int q = 0; q < Height; ++q) {
            AVIARY_UNROLL for (int v = 0; v < kVectors; ++v) store(scores + q * kRow + v * kLanes, sums[q][v]);
        }
    }

    AVIARY_INLINE void exponentiate(float* scores, Sight padded, Sight own, Sight seen, Operand* weights, Partial partial) const {
        const int begin = padded.begin - start, end = padded.end - start;
        const auto units = [&](int i, int kind) { return load(cache.key_units(block_at(start + i, seen), head) + kind * kBlockTokens + i % kBlockTokens); };
        if (Format::kScaled || softcap || own.begin > padded.begin || own.end < padded.end) {
            const float cap = softcap * kLog2E;
            for (int i = begin; i < end; i += kLanes) {
                Floats score = Format::kScaled ? load(scores + i) * units(i, 0) : load(scores + i);
                if (softcap) score = cap - 2 * cap / (exp(score * (2 / cap)) + 1.f);
                const Ints position = lane_numbers() + (start + i);
                store(scores + i, (position >= own.begin) & (position < own.end) ? score : splat(kNever));
            }
        }
        const auto write_weights = [&](const auto& weight_of) __attribute__((always_inline)) {
            Floats total{};
            _Pragma("GCC unroll 2") for (int i = begin; i < end; i += 2 * kLanes) {
                Floats low = weight_of(load(scores + i)), high = weight_of(load(scores + i + kLanes));
                if constexpr (!kSumsRounded) total += low + high;
                // A layer of another shape may have left anything in the place of a unit that is not read.
                if constexpr (Format::kScaled) low = low > 0 ? low * units(i, 1) : low, high = high > 0 ? high * units(i + kLanes, 1) : high;
                if constexpr (kHasDots) {
                    const Pairs rounded = to_bfloat16(low, high);
                    if constexpr (kSumsRounded) total = dot_pairs(rounded, Pairs{} + 0x3f803f80u, total);  // Times ones.
                    store(weights + i, rounded);
                } else {
                    store(weights + i, low), store(weights + i + kLanes, high);
                }
            }
            store(partial.weights(), total);
            return total;
        };
        // Most scores are moderate, and floats hold their weights without a search for the largest.
        const int first = std::max(own.begin, start) - start;
        if (kLanes == 16 && first < end && own.end > start && std::abs(scores[first]) < kModerateScore) {
            partial.power() = 0;
            if (peaks_between(write_weights([](Floats score) { return two_to(score); }), 0x1p-70f, 0x1p70f)) return;
        }
        Floats most[kTileVectors];
        std::fill_n(most, kTileVectors, splat(Partial::kNoPower));
        for (int i = begin; i < end; i += kStride) {
            AVIARY_UNROLL for (int v = 0; v < kTileVectors; ++v) most[v] = larger(load(scores + i + v * kLanes), most[v]);
        }
        const float power = max_of(larger(larger(most[0], most[1]), larger(most[2], most[3]))) + kRounder - kRounder;
        write_weights([=](Floats score) { return two_to_less(score, power); });
        partial.power() = power;
    }

    // 2^x, as precise as a bfloat16. It overflows to infinity.
    AVIARY_INLINE static Floats two_to(Floats x) {
        const Floats r = fraction_of(x);
        Floats series = splat(7.8024521e-2f);
        for (float term : {2.2606716e-1f, 6.9583356e-1f, 9.9992520e-1f}) series = mul_add(series, r, splat(term));
        return times_two_to_floor(series, x);
    }

    // 2^(x - whole), as 2^n * 2^r with |r| <= 1/2, and as precise as an operand. Exactly 0 far below 1.
    AVIARY_INLINE static Floats two_to_less(Floats x, float whole) {
        const Floats shifted = x + (kRounder - whole), r = x - (shifted - (kRounder - whole));
        Floats series = splat(kHasDots ? 5.5171624e-2f : 1.3276471e-3f);
        if constexpr (kHasDots) {
            for (float term : {2.4261114e-1f, 6.9326103e-1f, 9.9992806e-1f}) series = mul_add(series, r, splat(term));
        } else {
            for (float term : {9.6755410e-3f, 5.5507131e-2f, 2.4022120e-1f, 6.9314694e-1f, 1.0000001f}) series = mul_add(series, r, splat(term));
        }
        return x > whole - 64 ? (Floats)((Pairs)series + ((Pairs)shifted << 23)) : Floats{};
    }

    template <int Height, int Vectors>
    [[gnu::noinline]] void weigh(const Operand* weights, Sight seen, int dim, Partial partials) const {
        constexpr int kPairs = kBlockTokens / 2;
        Floats sums[Height][Vectors] = {};
        const size_t width = cache.heads.padded_dim();
        const auto multiply = [&]<bool Prefetch>() {
            for (int token = seen.begin / kBlockTokens * kBlockTokens; token < seen.end; token += kBlockTokens) {
                const Word* values = cache.values(blocks[token / kBlockTokens], head) + dim;
                const bool has_next = Prefetch && token + kSpanTokens < prefetch_end;
                const Word* next = has_next ? cache.keys(blocks[(token + kSpanTokens) / kBlockTokens], head) + dim : values;
                const Operand* operands = weights + token - start;
                _Pragma("GCC unroll 1") for (int pair = 0; pair < kPairs; ++pair, values += width, next += width, operands += 2) {
                    AVIARY_UNROLL for (int word = 0; Prefetch && word < Vectors * kLanes; word += kCacheLine / sizeof(Word)) __builtin_prefetch(next + word, 0, 2);
                    accumulate<Format>(sums, operands, kRow, [&](int v) { return values + v * kLanes; });
                }
            }
        };
        is_cold ? multiply.template operator()<true>() : multiply.template operator()<false>();
        AVIARY_UNROLL for (int q = 0; q < Height; ++q) {
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) store(partials[q].sums + dim + v * kLanes, sums[q][v]);
        }
    }
};

}  // namespace aviary::AVIARY_ISA
