// Causal attention over the paged KV cache: shares a batch's queries and spans out among the threads.
#pragma once

#include "amx_span.h"
#include "fixed_span.h"

namespace aviary::AVIARY_ISA {

template <class Format>
struct Attention {
    Rows qkv;
    KvCache<Format> cache;
    Rotary rotary;
    float scale;
    int window;     // 0 is none.
    float softcap;  // 0 is none.
    int cache_group;
    bool chunked, borrows, sees_ahead;
    const float* sinks;  // For each query head, or null.
    Rows out;

    void operator()(Step& step) const {
        const Batch batch = step.batch.of_group(cache_group);
        const Heads heads = cache.heads;
        // All writes come first: a sequence may read blocks that another fills in this same step.
        step.for_each_row([&](int row) {
            rotary.apply(qkv[row], heads, batch.positions[row], batch.turns[row]);
            for (int head = 0; !borrows && head < heads.kv; ++head) {
                const float* key = qkv[row] + (heads.query + head) * heads.dim;
                cache.write(batch.slots[row], head, key, key + heads.kv * heads.dim);
            }
        });

        thread_local std::vector<Task> whole, pieces;
        list_tasks(batch, std::min(std::max(step.rows * heads.query / (4 * step.pool.threads()), kLeastTaskQueries), kTaskQueries), whole);
        const Task* tasks = whole.data();  // Other threads have their own `whole`.
        const size_t partials = split_tasks(step, whole, pieces);
        if (!partials) return step.pool.run(whole.size(), [&](int index) { attend(tasks[index], batch, {}); });
        const Partial kept{step.scratch.get<float>(partials * Partial::floats(heads.padded_dim())), heads.padded_dim()};
        step.pool.run(pieces.size(), [&, piece = pieces.data()](int index) { attend(piece[index], batch, kept); });
        step.pool.run(whole.size(), [&](int index) { merge_pieces(tasks[index], kept); });
    }

private:
    static constexpr bool kIsFixed = std::is_same_v<Format, FixedPairs>;
    static constexpr int kTaskQueries = kHasAmx ? 384 : 8 * kTileRows;  // They share each span while it is in the cache.
    static constexpr int kLeastTaskQueries = 2 * AmxSpan::kQueries;
    static constexpr int kTasksAThread = 8;  // With fewer, threads would wait for each other.

    // Queries of one sequence that share a KV head, numbered row * group + head within the group.
    struct Task {
        const int32_t* blocks;
        int kv_head, first, size;
        int first_span, end_span;
        int kept = -1;  // If it is split: the index of its first partial. They are laid out [span][query].
    };

    Sight sight_of(int query, const Batch& batch) const {
        const int row = query / cache.heads.group(), end = batch.positions[row] + 1;
        return {!window ? 0 : chunked ? (end - 1) / window * window : std::max(end - window, 0), sees_ahead && batch.sights ? batch.sights[row] : end};
    }

    void finish(Partial total, const Task& task, int q) const {
        const int group = cache.heads.group();
        total.finish(head_of(out, task, q), cache.heads.dim, sinks ? sinks + task.kv_head * group + (task.first + q) % group : nullptr);
    }

    float* head_of(const Rows& rows, const Task& task, int q) const {
        const int group = cache.heads.group(), query = task.first + q;
        return rows[query / group] + (task.kv_head * group + query % group) * cache.heads.dim;
    }

    void list_tasks(const Batch& batch, int most_queries, std::vector<Task>& tasks) const {
        tasks.clear();
        const int group = cache.heads.group();
        for (int head = 0; head < cache.heads.kv; ++head) {
            for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
                const int32_t* blocks = batch.block_tables + size_t(sequence) * batch.table_width;
                const int end = batch.starts[sequence + 1] * group;
                for (int first = batch.starts[sequence] * group, size; first < end; first += size) {
                    size = divide_up(end - first, divide_up(end - first, most_queries));
                    if (kHasAmx) size = std::min(round_up(size, AmxSpan::kQueries), end - first);
                    const int begin = sight_of(first, batch).begin, stop = sight_of(first + size - 1, batch).end;
                    tasks.push_back({blocks, head, first, size, begin / kSpanTokens, divide_up(stop, kSpanTokens)});
                }
            }
        }
    }

    // Cuts a few long tasks along their keys. Returns how many partials the pieces leave.
    // Many queries' partials would overflow the cache, so those tasks are cut only if threads would be idle.
    static size_t split_tasks(const Step& step, std::vector<Task>& tasks, std::vector<Task>& pieces) {
        const int wanted = kTasksAThread * step.pool.threads();
        if (step.pool.threads() == 1 || int(tasks.size()) >= wanted) return 0;
        pieces.clear();
        size_t partials = 0;
        for (Task& task : tasks) {
            const bool stays_whole = task.size > AmxSpan::kQueries && int(tasks.size()) >= 2 * step.pool.threads();
            const int spans = task.end_span - task.first_span, length = stays_whole ? spans : divide_up(spans, divide_up(wanted, tasks.size()));
            if (length < spans) task.kept = partials, partials += spans * task.size;
            for (int done = 0; done < spans; done += length) {
                Task& piece = pieces.emplace_back(task);
                piece.first_span += done, piece.end_span = std::min(piece.first_span + length, task.end_span);
                if (task.kept >= 0) piece.kept += done * task.size;
            }
        }
        return partials;
    }

    void attend(const Task& task, const Batch& batch, Partial kept) const {
        const int width = cache.heads.padded_dim(), partial_floats = (kTaskQueries + AmxSpan::kQueries) * Partial::floats(width);
        thread_local Scratch scratch;
        const Partial totals{scratch.get<float>(partial_floats + kTaskQueries * width), width}, fresh = totals[kTaskQueries];
        Operand* queries = reinterpret_cast<Operand*>(totals.sums + partial_floats);
        Sight sights[kTaskQueries];
        // Each span fetches the next one's keys.
        const int begin = std::max(sight_of(task.first, batch).begin, task.first_span * kSpanTokens);
        const int end = std::min(sight_of(task.first + task.size - 1, batch).end, task.end_span * kSpanTokens);
        for (int token = begin; token < std::min(end, begin + kSpanTokens); token += kBlockTokens) {
            const auto* keys = cache.keys(task.blocks[token / kBlockTokens], task.kv_head);
            for (int word = 0; word < cache.key_words(); word += kCacheLine / sizeof(*keys)) __builtin_prefetch(keys + word, 0, 2);
        }
        for (int q = 0; q < task.size; ++q) {
            const float* query = head_of(qkv, task, q);
            if constexpr (kIsFixed) FixedSpan<Format>::prepare_query(query, cache.heads, scale * kLog2E, queries + q * width);
            else for (int i = 0; i < cache.heads.dim; i += kLanes) store_operands(queries + q * width + i, load(query + i) * (scale * kLog2E));
            sights[q] = sight_of(task.first + q, batch);
            totals[q].clear();
        }
        for (int index = task.first_span; index < task.end_span; ++index) {
            Span<Format> span{cache, task.blocks, task.kv_head, index * kSpanTokens, softcap, true, end};
            const auto kept_for = [&](int q) { return kept[task.kept + (index - task.first_span) * task.size + q]; };
            int first = 0, stop = task.size;  // Of the queries that see the span.
            for (; first < stop && sights[first].end <= span.start; ++first) {
                if (task.kept >= 0) kept_for(first).clear();
            }
            for (; first < stop && sights[stop - 1].begin >= span.start + kSpanTokens; --stop) {
                if (task.kept >= 0) kept_for(stop - 1).clear();
            }
            attend_to(span, queries + first * width, sights + first, stop - first, fresh, [&](int q, Partial partial) {
                task.kept < 0 ? totals[first + q].merge(partial) : kept_for(first + q).assign(partial);
            });
        }
        for (int q = 0; task.kept < 0 && q < task.size; ++q) finish(totals[q], task, q);
    }

    // Calls `take(query, partial)` for each.
    template <class Take>
    void attend_to(Span<Format>& span, const Operand* queries, const Sight* sights, int count, Partial spare, const Take& take) const {
        const auto for_each_tile = [&](int most, const auto& attend_tile) {
            for (int tile = 0, tiles = divide_up(count, most); tile < tiles; ++tile, span.is_cold = false) {
                const int first = count * tile / tiles, height = count * (tile + 1) / tiles - first;
                attend_tile(queries + first * spare.width, sights + first, height);
                for (int q = 0; q < height; ++q) take(first + q, spare[q]);
            }
        };
        if constexpr (kHasAmx && !Format::kScaled) {
            if (count && AmxSpan::serves(cache.heads)) {
                const amx::Scope scope;
                const AmxSpan wide(span, {sights[0].begin, sights[count - 1].end});
                return for_each_tile(AmxSpan::kQueries, [&](auto... tile) { wide.attend(tile..., spare); });
            }
        }
        const auto attend_with = [&](const auto& kernel) {
            for_each_tile(kTileRows, [&](const Operand* own, const Sight* seen, int height) {
                with_constant<kTileRows>(height, [&]<int Height>() { kernel.template attend<Height>(own, seen, spare); });
            });
        };
        if constexpr (!kIsFixed) attend_with(span);
        else if (count) attend_with(FixedSpan<Format>(span, {sights[0].begin, sights[count - 1].end}));
    }

    void merge_pieces(const Task& task, Partial kept) const {
        thread_local Scratch scratch;
        const Partial total{scratch.get<float>(Partial::floats(kept.width)), kept.width};
        for (int q = 0; task.kept >= 0 && q < task.size; ++q) {
            total.clear();
            for (int span = 0; span < task.end_span - task.first_span; ++span) total.merge(kept[task.kept + span * task.size + q]);
            finish(total, task, q);
        }
    }
};

}  // namespace aviary::AVIARY_ISA
