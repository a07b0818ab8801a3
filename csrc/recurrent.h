// Layers that keep a state in place of keys and values: the gated delta rule, and Mamba-2.
//
// Both go a token at a time, in float32, so a state is the same however its tokens were cut into chunks.
#pragma once

#include "rowwise.h"

namespace aviary::AVIARY_ISA {

// The fields of aviary.kernels.interface.Recurrence. A state is [tap - 1][channel], and then
// [head][strip of value dimensions][key dimension]. Channels and value dimensions are padded.
struct Recurrence {
    static constexpr int kPadding = 16, kMostTaps = 8, kStripVectors = 4;

    Rows x, rates, states, out;
    int key_heads, heads, key_dim, value_dim;
    Rows taps;  // Their last row is the bias.
    int num_taps;
    const float *decays, *rate_biases, *skips;  // With no skips, it is the delta rule.

    void operator()(Step& step) const {
        const int runs = divide_up(x.width, 16 * kLanes), sequences = step.batch.num_sequences;
        step.pool.run(sequences * runs, [&](int task) {
            const int first = task % runs * 16 * kLanes;
            for (int channel = first; channel < std::min(x.width, first + 16 * kLanes); channel += kLanes) convolve(step.batch, task / runs, channel);
        });
        step.pool.run(sequences * heads, [&](int task) { scan(step.batch, task / heads, task % heads); });
    }

private:
    // What one token does to one head.
    struct Turn {
        float decay, gain, key_factor, query_factor;
    };

    void convolve(const Batch& batch, int sequence, int channel) const {
        const int channels = round_up(x.width, kPadding), past = num_taps - 1, source = batch.source(sequence);
        Floats seen[kMostTaps] = {};
        for (int tap = 0; source >= 0 && tap < past; ++tap) seen[tap] = load(states[source] + tap * channels + channel);
        for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
            seen[past] = load(x[row] + channel);
            Floats sum = load(taps[num_taps] + channel);
            for (int tap = 0; tap <= past; ++tap) sum = mul_add(seen[tap], load(taps[tap] + channel), sum);
            store(x[row] + channel, activate({heads ? Activation::silu : Activation::none}, sum));
            std::copy_n(seen + 1, past, seen);
            for (int tap = 0; batch.target(row) >= 0 && tap < past; ++tap) store(states[batch.target(row)] + tap * channels + channel, seen[tap]);
        }
    }

    const float* query_of(int row, int head) const { return x[row] + head / (heads / key_heads) * key_dim; }
    const float* key_of(int row, int head) const { return query_of(row, head) + key_heads * key_dim; }

    float inverse_length(const float* vector) const {
        Floats squares{};
        for (int i = 0; i < key_dim; i += kLanes) squares = mul_add(keep_first(load(vector + i), key_dim - i, 0), load(vector + i), squares);
        return 1 / std::sqrt(sum_of(squares) + 1e-6f);
    }

    Turn turn_of(int row, int head) const {
        const float raw = rates[row][head] + rate_biases[head], rate = raw > 20 ? raw : std::log1p(std::exp(raw));
        const float fall = decays[head] * rate, decay = fall < -60 ? 0 : std::exp(fall);  // Denormals are slow.
        if (skips) return {decay, rate, 1, 1};
        const float gain = 1 / (1 + std::exp(-rates[row][heads + head]));
        return {decay, gain, inverse_length(key_of(row, head)), inverse_length(query_of(row, head)) / std::sqrt(float(key_dim))};
    }

    void scan(const Batch& batch, int sequence, int head) const {
        thread_local std::vector<Turn> turns;
        turns.clear();
        for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) turns.push_back(turn_of(row, head));
        for (int dim = 0; dim < value_dim; dim += kStripVectors * kLanes) {
            with_constant<kStripVectors>(divide_up(value_dim - dim, kLanes), [&]<int Vectors>() { scan_strip<Vectors>(batch, sequence, head, dim, turns.data()); });
        }
    }

    // Value dimensions do not mix, so a strip of them goes through all the tokens while it is in the cache.
    template <int Vectors>
    void scan_strip(const Batch& batch, int sequence, int head, int dim, const Turn* turn) const {
        const int width = round_up(value_dim, kPadding), source = batch.source(sequence);
        const size_t place = (num_taps - 1) * round_up(x.width, kPadding) + (size_t(head) * width + dim) * key_dim;
        thread_local Scratch scratch;
        Floats* working = scratch.get<Floats>(key_dim * Vectors);
        const Floats* state = source < 0 ? working : reinterpret_cast<const Floats*>(states[source] + place);
        if (source < 0) std::fill_n(working, key_dim * Vectors, Floats{});
        for (int row = batch.starts[sequence], end = batch.starts[sequence + 1]; row < end; ++row, ++turn) {
            const float *query = query_of(row, head), *key = key_of(row, head), *value = x[row] + 2 * key_heads * key_dim + head * value_dim + dim;
            Floats change[Vectors] = {}, sums[Vectors] = {};
            for (int i = 0; !skips && i < key_dim; ++i) {
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) change[v] = mul_add(state[i * Vectors + v], splat(key[i]), change[v]);
            }
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v)
                change[v] = (load(value + v * kLanes) - change[v] * (turn->decay * turn->key_factor)) * (turn->gain * turn->key_factor);
            Floats* next = batch.target(row) < 0 ? working : reinterpret_cast<Floats*>(states[batch.target(row)] + place);
            const Floats decay = splat(turn->decay);
            for (int i = 0; i < key_dim; ++i) {
                AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) {
                    const Floats cell = next[i * Vectors + v] = mul_add(state[i * Vectors + v], decay, change[v] * key[i]);
                    sums[v] = mul_add(cell, splat(query[i]), sums[v]);
                }
            }
            state = next;
            float results[Vectors * kLanes];
            AVIARY_UNROLL for (int v = 0; v < Vectors; ++v) store(results + v * kLanes, sums[v] * turn->query_factor + load(value + v * kLanes) * (skips ? skips[head] : 0));
            std::copy_n(results, std::min(Vectors * kLanes, value_dim - dim), out[row] + head * value_dim + dim);
        }
    }
};

}  // namespace aviary::AVIARY_ISA
