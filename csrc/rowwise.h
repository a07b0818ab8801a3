// What is done to one row at a time: norms, activations and copies.
#pragma once

#include <cmath>

#include "step.h"

namespace aviary::AVIARY_ISA {

// An RMS norm, or with shifts a layer norm. Without scales it does nothing. Both are padded like a row.
struct Norm {
    const float *scales = nullptr, *shifts = nullptr;
    float epsilon = 0;

    // The norm of one row.
    struct Of {
        const float *row, *scales, *shifts;
        float mean, factor;

        AVIARY_INLINE Floats at(int i) const {
            if (!scales) return load(row + i);
            const Floats scaled = (load(row + i) - mean) * factor * load(scales + i);
            return shifts ? scaled + load(shifts + i) : scaled;
        }
    };

    Of of(const float* row, int width) const {
        Floats total{}, squares{};
        for (int i = 0; shifts && i < width; i += kLanes) total += keep_first(load(row + i), width - i, 0);
        const float mean = sum_of(total) / width;
        for (int i = 0; scales && i < width; i += kLanes) {
            const Floats deviation = keep_first(load(row + i) - mean, width - i, 0);
            squares = mul_add(deviation, deviation, squares);
        }
        return {row, scales, shifts, mean, 1 / std::sqrt(sum_of(squares) / width + epsilon)};
    }
};

struct Activation {
    enum Kind { none, silu, gelu, gelu_tanh, relu2, sigmoid, swiglu, softplus } kind;
    float alpha = 0, limit = 0;  // Of gpt-oss's SwiGLU.
};

// Sorting needs an order, which NaNs do not have.
inline float orderable(float value) { return value == value ? value : -INFINITY; }

// The error function is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
inline Floats gelu(Floats x) {
    const Floats size = larger(x, -x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * size);
    Floats series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = mul_add(series, t, splat(term));
    const Floats tail = 0.5f * series * t * exp(-size * size);
    return x * (x < 0.f ? tail : 1.f - tail);
}

// log(1 + t) is 2 atanh(t / (2 + t)), whose series is within 2e-8 after seven terms.
inline Floats softplus(Floats x) {
    Floats tail = exp(smaller(x, -x)), z = tail / (2.f + tail), series{};
    for (int power = 13; power > 0; power -= 2) series = mul_add(series, z * z, splat(2.f / power));
    return mul_add(series, z, larger(x, Floats{}));
}

inline Floats activate(Activation how, Floats x) {
    switch (how.kind) {
    case Activation::none: return x;
    case Activation::silu: return x / (1.f + exp(-x));
    case Activation::gelu: return gelu(x);
    case Activation::relu2: return larger(x, Floats{}) * x;
    case Activation::sigmoid: return 1.f / (1.f + exp(-x));
    case Activation::softplus: return softplus(x);
    case Activation::swiglu: return x = smaller(x, splat(how.limit)), x / (1.f + exp(-how.alpha * x));
    default: return x / (1.f + exp(-1.59576912f * x * (1.f + 0.044715f * x * x)));
    }
}

inline void rotate_halves(float* head, const float* angles, int rotated) {
    const int half = rotated / 2;
    for (int i = 0; i < half; ++i) {
        const float a = head[i], b = head[half + i];
        head[i] = a * angles[i] - b * angles[half + i];
        head[half + i] = b * angles[i] + a * angles[half + i];
    }
}

struct Add {
    Rows x;
    Norm norm;
    float factor;
    Rows out;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            const auto normed = norm.of(x[row], x.width);
            for (int i = 0; i < x.width; i += kLanes) store(out[row] + i, (load(out[row] + i) + normed.at(i)) * factor);
        });
    }
};

// In place, in runs of `size` values.
struct Normalize {
    Rows x;
    Norm norm;
    int size;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            for (int first = 0; first < x.width; first += size) {
                float* values = x[row];
                const auto own = norm.of(values + first, size);
                for (int i = first; i < first + size; ++i) values[i] = (values[i] - own.mean) * own.factor * norm.scales[i] + (norm.shifts ? norm.shifts[i] : 0);
            }
        });
    }
};

struct Gate {
    Rows x, gates;  // A row may have one gate for all its values.
    Activation activation;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            for (int i = 0; i < x.width; i += kLanes)
                store(x[row] + i, load(x[row] + i) * activate(activation, gates.width == 1 ? splat(gates[row][0]) : load(gates[row] + i)));
        });
    }
};

// The table's first row is for rows with no adapter.
struct LookUp {
    Rows table, out;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) { std::copy_n(table[step.adapter(row) + 1], out.width, out[row]); });
    }
};

struct Rotate {
    Rows x;
    const float* table;
    int rotated, dim;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            for (int i = 0; i < x.width; i += dim) rotate_halves(x[row] + i, table + size_t(step.batch.positions[row]) * rotated, rotated);
        });
    }
};

struct Reorder {
    Rows x;
    const int32_t* columns;  // A negative one gives zero.
    Rows out;

    void operator()(Step& step) const {
        step.for_each_row([&](int row) {
            for (int i = 0; i < out.width; ++i) out[row][i] = columns[i] < 0 ? 0 : x[row][columns[i]];
        });
    }
};

}  // namespace aviary::AVIARY_ISA
