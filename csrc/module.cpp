// Python bindings. aviary/kernels/native.py is the only caller: it lays the arrays out and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "amx_linear.h"
#include "attention.h"
#include "block_linear.h"
#include "byte_linear.h"
#include "fixed_linear.h"
#include "latent.h"
#include "linear.h"
#include "mixture.h"
#include "recurrent.h"
#include "sample.h"

namespace nb = nanobind;

namespace aviary::AVIARY_ISA {

using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using ByteRows = nb::ndarray<int8_t, nb::ndim<2>, nb::device::cpu>;
using FloatArray = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using ByteArray = nb::ndarray<int8_t, nb::c_contig, nb::device::cpu>;
using IntArray = nb::ndarray<int32_t, nb::c_contig, nb::device::cpu>;
using LongArray = nb::ndarray<int64_t, nb::c_contig, nb::device::cpu>;

Rows rows_of(const FloatRows& array) { return {array.data(), int(array.shape(1)), size_t(array.stride(0))}; }
const float* data_of(const std::optional<FloatArray>& array) { return array ? array->data() : nullptr; }

// The fields of aviary.kernels.packing.Packed.
using Packed = std::tuple<ByteArray, int, int, int, std::optional<LongArray>, std::optional<FloatArray>, std::optional<FloatArray>,
                          std::optional<FloatArray>, bool, int, std::optional<std::tuple<int, int, int, int, bool, bool>>>;
using ActivationFields = std::tuple<int, float, float>;
using RoutingFields = std::tuple<FloatRows, int, bool, bool, std::optional<FloatArray>, std::optional<FloatArray>, int, int, bool, int>;
using NormFields = std::optional<std::tuple<FloatArray, float, std::optional<FloatArray>>>;

Norm norm_of(const NormFields& fields) {
    return fields ? Norm{std::get<0>(*fields).data(), data_of(std::get<2>(*fields)), std::get<1>(*fields)} : Norm{};
}

Activation activation_of(const ActivationFields& fields) { return {Activation::Kind(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)}; }

LatentCache latents_of(const ByteRows& cache, const FloatRows& entries) {
    return {reinterpret_cast<char*>(cache.data()), size_t(cache.stride(0)), int(entries.shape(1))};
}

template <class Body>
void with_matrix(const Packed& packed, const Body& body) {
    const auto& [bytes, bits, panels, inputs, starts, scales, gains, bias, gated, outputs, blocks] = packed;
    if (blocks) {
        const auto [kind, group, block_groups, centre, has_offsets, has_factors] = *blocks;
        return body(BlockMatrix{reinterpret_cast<const char*>(bytes.data()), data_of(scales), panels, inputs, bits, bytes.size() / panels,
                                BlockMatrix::Kind(kind), group, block_groups, centre, has_offsets, has_factors});
    }
    if (bits == 16) body(PlainMatrix{reinterpret_cast<const uint32_t*>(bytes.data()), panels, inputs / 2});
    if constexpr (kHasAmx) {
        if (bits == 12) body(CompactMatrix{reinterpret_cast<const char*>(bytes.data()), starts->data(), panels, inputs / 2});
    } else if constexpr (kHasFixedPoint) {
        if (bits == 12) body(FixedMatrix{bytes.data(), data_of(scales), panels, inputs / 2});
    }
    if constexpr (kHasDots) {
        if (bits == 8) body(ByteMatrix{bytes.data(), data_of(scales), {data_of(gains)}, panels, inputs / 4});
    }
}

std::function<void(Step&)> product_of(Rows x, const Packed& weight, Norm norm, Rows extra, ActivationFields activation, bool add, Rows out) {
    const Finish finish = std::get<8>(weight) ? Finish::gate : add ? Finish::add : Finish::store;
    const Product product{x, data_of(std::get<7>(weight)), norm, extra, activation_of(activation), finish, out};
    std::function<void(Step&)> operation;
    with_matrix(weight, [&]<class Weight>(Weight matrix) {
        if constexpr (std::is_same_v<Weight, PlainMatrix> || std::is_same_v<Weight, CompactMatrix>)
            operation = std::conditional_t<kHasAmx, AmxLinear<Weight>, Linear>{product, matrix};
        else if constexpr (std::is_same_v<Weight, ByteMatrix>) operation = std::conditional_t<kHasAmx, AmxByteLinear, ByteLinear>{ByteLinear{product, matrix}};
        else if constexpr (std::is_same_v<Weight, BlockMatrix>) operation = BlockLinear{product, matrix};
        else operation = FixedLinear{product, matrix};
    });
    return operation;
}

// Writes plain panels compactly, and where each starts. Returns false if they do not fit `to`.
bool compact(ByteArray plain, ByteArray to, LongArray starts) {
    const int pairs = plain.shape(1) / PlainMatrix::kLineBytes;
    nb::gil_scoped_release native;
    int64_t* start = starts.data();
    for (size_t panel = 0; panel < plain.shape(0); ++panel, ++start) {
        const Compactor compactor(reinterpret_cast<const uint16_t*>(plain.data() + panel * plain.shape(1)), pairs);
        if (size_t(start[1] = start[0] + compactor.bytes()) > to.size()) return false;
        compactor.write(reinterpret_cast<char*>(to.data()) + start[0]);
    }
    return true;
}

// Writes plain panels in fixed point, and their columns' units. Returns false if that would lose too much.
bool to_fixed_point(ByteArray plain, ByteArray to, FloatArray scales) {
    nb::gil_scoped_release native;
    for (size_t panel = 0; panel < plain.shape(0); ++panel) {
        const auto words = reinterpret_cast<const uint32_t*>(plain.data() + panel * plain.shape(1));
        if (!FixedMatrix::encode(words, plain.shape(1) / PlainMatrix::kLineBytes, to.data() + panel * to.shape(1), scales.data() + panel * kPanelColumns)) return false;
    }
    return true;
}

// A forward pass, recorded once, so that no Python runs between its operations.
struct Program {
    Pool& pool;
    std::vector<std::pair<const char*, std::function<void(Step&)>>> operations;
    std::map<std::string, double> timings;  // Seconds in the last pass, by kind of operation.
    Scratch scratch;
    Selection selection;
    std::atomic<uint64_t> progress{0};

    explicit Program(Pool& pool) : pool(pool) {}

    void embed(const Packed& table, int first_token, int num_tokens, float scale, std::optional<FloatArray> positions, FloatRows out) {
        with_matrix(table, [&]<class Table>(Table matrix) {
            operations.push_back({"other", Embed<Table>{matrix, first_token, num_tokens, scale, data_of(positions), rows_of(out)}});
        });
    }

    void linear(FloatRows x, const Packed& weight, const NormFields& norm, std::optional<FloatRows> extra, ActivationFields activation,
                bool add, FloatRows out) {
        const Rows addend = extra ? rows_of(*extra) : Rows{};
        operations.push_back({"products", product_of(rows_of(x), weight, norm_of(norm), addend, activation, add, rows_of(out))});
    }

    void mixture(FloatRows x, const std::vector<std::tuple<Packed, Packed>>& branches, const NormFields& norm, ActivationFields activation,
                 std::optional<RoutingFields> routing, std::tuple<FloatRows, FloatRows, FloatRows> spares,
                 FloatRows out) {
        const Rows inputs = rows_of(std::get<0>(spares)), middle = rows_of(std::get<1>(spares)), results = rows_of(std::get<2>(spares));
        Mixture mixture{rows_of(x), inputs, results, rows_of(out)};
        if (routing) {
            const auto& [scores, count, normalize, sigmoid, biases, gains, groups, kept_groups, weighs_inputs, first] = *routing;
            mixture.routing = {rows_of(scores), count, normalize, sigmoid, data_of(biases), data_of(gains), groups, kept_groups, weighs_inputs, first};
        }
        for (const auto& [first, second] : branches) {
            mixture.branches.push_back({product_of(inputs, first, norm_of(norm), {}, activation, false, middle),
                                        product_of(middle, second, {}, {}, {}, false, results)});
        }
        operations.push_back({"products", std::move(mixture)});
    }

    void attention(FloatRows qkv, ByteRows cache, bool int8, FloatArray rotations, std::tuple<int, int, int> heads,
                   std::tuple<float, int, float, int, bool, bool, bool> settings, const NormFields& query_norm, const NormFields& key_norm,
                   std::optional<FloatArray> sinks, std::optional<FloatArray> gains, FloatRows out) {
        const auto record = [&]<class Format>(Format) {
            const KvCache<Format> pages{reinterpret_cast<typename Format::Word*>(cache.data()), {std::get<0>(heads), std::get<1>(heads), std::get<2>(heads)}, size_t(cache.stride(0))};
            const Rotary rotary{rotations.data(), int(rotations.shape(1)), norm_of(query_norm), norm_of(key_norm), data_of(gains)};
            const auto [scale, window, softcap, group, chunked, borrows, sees_ahead] = settings;
            operations.push_back({"attention", Attention<Format>{rows_of(qkv), pages, rotary, scale, window, softcap, group, chunked, borrows, sees_ahead, data_of(sinks), rows_of(out)}});
        };
        int8 ? record(Int8Pairs{}) : record(WidePairs{});
    }

    void select(FloatRows queries, FloatRows keys, FloatRows weights, ByteRows cache, int count, int group) {
        operations.push_back({"attention", Indexer{rows_of(queries), rows_of(keys), rows_of(weights), latents_of(cache, keys), count, group, &selection}});
    }

    void latent_attention(FloatRows queries, FloatRows rotated, FloatRows entries, ByteRows cache, std::tuple<int, float, int, bool> style, FloatRows out) {
        const auto [heads, scale, group, sparse] = style;
        operations.push_back({"attention", LatentAttention{rows_of(queries), rows_of(rotated), rows_of(entries), latents_of(cache, entries), heads, scale, group,
                                                           sparse ? &selection : nullptr, rows_of(out)}});
    }

    void recur(FloatRows x, FloatRows rates, FloatRows states, std::tuple<int, int, int, int> shape, FloatRows taps, FloatArray decays,
               FloatArray rate_biases, std::optional<FloatArray> skips, FloatRows out) {
        const auto [key_heads, heads, key_dim, value_dim] = shape;
        operations.push_back({"attention", Recurrence{rows_of(x), rows_of(rates), rows_of(states), rows_of(out), key_heads, heads, key_dim, value_dim,
                                                      rows_of(taps), int(taps.shape(0)) - 1, decays.data(), rate_biases.data(), data_of(skips)}});
    }

    void add(FloatRows x, const NormFields& norm, float factor, FloatRows out) {
        operations.push_back({"other", Add{rows_of(x), norm_of(norm), factor, rows_of(out)}});
    }

    void normalize(FloatRows x, const NormFields& norm, int size) { operations.push_back({"other", Normalize{rows_of(x), norm_of(norm), size}}); }

    void gate(FloatRows x, FloatRows gates, ActivationFields activation) {
        operations.push_back({"other", Gate{rows_of(x), rows_of(gates), activation_of(activation)}});
    }

    void look_up(FloatRows table, FloatRows out) { operations.push_back({"other", LookUp{rows_of(table), rows_of(out)}}); }

    void rotate(FloatRows x, FloatArray rotations, int dim) {
        operations.push_back({"other", Rotate{rows_of(x), rotations.data(), int(rotations.shape(1)), dim}});
    }

    void reorder(FloatRows x, IntArray columns, FloatRows out) {
        operations.push_back({"other", Reorder{rows_of(x), columns.data(), rows_of(out)}});
    }

    void keep_output_rows(const std::vector<FloatRows>& arrays) {
        std::vector<Rows> buffers;
        for (const auto& array : arrays) buffers.push_back(rows_of(array));
        operations.push_back({"other", [buffers](Step& step) {
            step.rows = step.batch.num_outputs;
            step.only_outputs = true;
            for (const Rows& buffer : buffers) {
                for (int row = 0; row < step.rows; ++row)
                    std::memmove(buffer[row], buffer[step.batch.output_rows[row]], buffer.width * sizeof(float));
            }
        }});
    }

    void call(nb::handle function) {
        operations.push_back({"exchanges", [function](Step& step) {
            nb::gil_scoped_acquire python;
            function(step.rows);
        }});
    }

    void run(IntArray tokens, IntArray positions, IntArray slots, IntArray starts, IntArray tables, IntArray outputs,
             IntArray adapters, std::optional<IntArray> states, std::optional<IntArray> turns, std::optional<IntArray> sights) {
        const Batch batch{tokens.data(), positions.data(), slots.data(), starts.data(), tables.data(), outputs.data(),
                          adapters.data(), states ? states->data() : nullptr, turns ? turns->data() : positions.data(),
                          sights ? sights->data() : nullptr, int(tokens.size()), int(tables.shape(1)), int(tables.shape(2)), int(outputs.size())};
        Step step{pool, scratch, batch, int(tokens.size())};
        nb::gil_scoped_release native;
        timings.clear();
        auto before = std::chrono::steady_clock::now();
        for (auto& [kind, operation] : operations) {
            operation(step);
            progress.fetch_add(1, std::memory_order_relaxed);
            const auto now = std::chrono::steady_clock::now();
            timings[kind] += std::chrono::duration<double>(now - std::exchange(before, now)).count();
        }
    }
};

using DrawFields = std::tuple<int, float, int, double, double, double, uint64_t>;

std::vector<int> sample(Pool& pool, FloatRows array, const std::vector<DrawFields>& draws) {
    const Rows logits = rows_of(array);
    std::vector<int> tokens(draws.size());
    nb::gil_scoped_release native;
    pool.run(draws.size(), [&](int index) {
        thread_local Sampler sampler;
        const auto draw = std::apply([](auto... fields) { return Draw{fields...}; }, draws[index]);
        tokens[index] = sampler.draw(logits[draw.row], logits.width, draw);
    });
    return tokens;
}

// Ask the portable module: it is the one that any CPU can import.
std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (amx::request()) names.push_back("amx");
        names.push_back("avx512");
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && getauxval(AT_HWCAP2) & HWCAP2_BF16) names.push_back("arm");
#endif
    names.push_back("portable");
    return names;
}

void bind(nb::module_& module) {
    if (kHasAmx) amx::request();
    module.attr("LANES") = kLanes;
    module.attr("HAS_DOTS") = kHasDots;
    module.attr("BYTE_BIAS") = kByteBias;
    module.def("instruction_sets", instruction_sets);
    module.def("page_bytes", [](int head_dim, bool int8) {
        const Heads heads{1, 1, head_dim};
        return int8 ? KvCache<Int8Pairs>{nullptr, heads}.page_bytes() : KvCache<WidePairs>{nullptr, heads}.page_bytes();
    });
    if (kHasAmx) module.def("compact", compact);
    if (kHasFixedPoint) module.def("to_fixed_point", to_fixed_point);
    nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def("sample", sample);
    nb::class_<Program>(module, "Program")
        .def(nb::init<Pool&>(), nb::keep_alive<1, 2>())
        .def("embed", &Program::embed)
        .def("linear", &Program::linear)
        .def("mixture", &Program::mixture)
        .def("add", &Program::add)
        .def("reorder", &Program::reorder)
        .def("attention", &Program::attention)
        .def("select", &Program::select)
        .def("latent_attention", &Program::latent_attention)
        .def("recur", &Program::recur)
        .def("normalize", &Program::normalize)
        .def("gate", &Program::gate)
        .def("look_up", &Program::look_up)
        .def("rotate", &Program::rotate)
        .def("keep_output_rows", &Program::keep_output_rows)
        .def("call", &Program::call)
        .def("run", &Program::run)
        .def("timings", [](const Program& program) { return program.timings; })
        .def("progress", [](const Program& program) { return program.progress.load(); });
}

}  // namespace aviary::AVIARY_ISA

// The indirection expands AVIARY_MODULE before nanobind pastes it into names.
#define AVIARY_DEFINE_MODULE(name) NB_MODULE(name, module) { nb::set_leak_warnings(false); aviary::AVIARY_ISA::bind(module); }
AVIARY_DEFINE_MODULE(AVIARY_MODULE)
