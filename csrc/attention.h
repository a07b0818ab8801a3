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

        thread_local Tasks tasks, pieces;  // Other threads must be given pointers.
        list_tasks(batch, std::clamp(step.rows * heads.query / (4 * step.pool.threads()), 2 * kFewQueries, kTaskQueries), tasks);
        const size_t partials = split_tasks(step.pool.threads(), tasks, pieces);
        const Partial kept{step.scratch.get<float>(partials * Partial::floats(heads.padded_dim())), heads.padded_dim()};
        step.pool.run(pieces.size(), [&, piece = pieces.data()](int index) { attend(piece[index], batch, kept); });
        if (partials) step.pool.run(tasks.size(), [&, task = tasks.data()](int index) { merge_pieces(task[index], batch, kept); });
    }

private:
    static constexpr bool kIsFixed = std::is_same_v<Format, FixedPairs>;
    static constexpr int kTaskQueries = kHasAmx ? 384 : 16 * kTileRows;  // They share each span while it is in the cache.
    static constexpr int kFewQueries = AmxSpan::kQueries, kSpanBlocks = kSpanTokens / kBlockTokens;
    static constexpr int kTasksAThread = 8;  // With fewer, threads would wait for each other.

    // Queries that share a KV head, numbered row * group + head within the group.
    struct Task {
        int kv_head, first, size, first_span, end_span;
        int kept = -1;  // If it is split: the index of its first partial. They are laid out [span][query].
    };
    using Tasks = std::vector<Task>;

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

    // Adjacent sequences share a task if they have a common prefix and few queries.
    void list_tasks(const Batch& batch, int most_queries, Tasks& tasks) const {
        tasks.clear();
        const int group = cache.heads.group();
        for (int head = 0; head < cache.heads.kv; ++head) {
            for (int first = 0, size; first < batch.num_tokens * group; first += size) {
                const int left = *std::upper_bound(batch.starts, batch.starts + batch.num_sequences, first / group) * group - first;
                size = std::min(round_up(divide_up(left, divide_up(left, most_queries)), kHasAmx ? kFewQueries : kTileRows), left);
                const int begin = sight_of(first, batch).begin / kSpanTokens, end = divide_up(sight_of(first + size - 1, batch).end, kSpanTokens);
                const bool shares_prefix = first && !window && end > 1 && same_span(table_of(first, batch), table_of(first - 1, batch));
                if (!shares_prefix || tasks.back().size + size > kFewQueries) tasks.push_back({head, first, 0, begin, end});
                tasks.back().size += size, tasks.back().end_span = std::max(tasks.back().end_span, end);
            }
        }
    }

    const int32_t* table_of(int query, const Batch& batch) const { return batch.table_of(query / cache.heads.group()); }
    static bool same_span(const int32_t* own, const int32_t* other) { return std::equal(own, own + kSpanBlocks, other); }

    // Cuts long tasks along their keys. Returns how many partials they leave.
    // Many queries' partials would overflow the cache, so those tasks are cut only if threads would be idle.
    static size_t split_tasks(int threads, Tasks& tasks, Tasks& pieces) {
        pieces.clear();
        size_t partials = 0, all_spans = 0;
        for (const Task& task : tasks) all_spans += task.end_span - task.first_span;
        for (Task& task : tasks) {
            const bool stays_whole = threads == 1 || (task.size > kFewQueries && int(tasks.size()) >= 3 * threads);
            const int spans = task.end_span - task.first_span, length = stays_whole ? spans : divide_up(all_spans, kTasksAThread * threads);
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
        const int width = cache.heads.padded_dim(), partial_floats = (kTaskQueries + kFewQueries) * Partial::floats(width);
        thread_local Scratch scratch;
        const Partial totals{scratch.get<float>(partial_floats + kTaskQueries * width), width}, fresh = totals[kTaskQueries];
        Operand* queries = reinterpret_cast<Operand*>(totals.sums + partial_floats);
        Sight sights[kTaskQueries];
        const int32_t* tables[kTaskQueries];
        for (int q = 0; q < task.size; ++q) {
            const float* query = head_of(qkv, task, q);
            if constexpr (kIsFixed) FixedSpan<Format>::prepare_query(query, cache.heads, scale * kLog2E, queries + q * width);
            else for (int i = 0; i < cache.heads.dim; i += kLanes) store_operands(queries + q * width + i, load(query + i) * (scale * kLog2E));
            sights[q] = sight_of(task.first + q, batch), tables[q] = table_of(task.first + q, batch);
            totals[q].clear();
        }
        for (int index = task.first_span; index < task.end_span; ++index) {
            const int start = index * kSpanTokens, end = start + kSpanTokens, block = index * kSpanBlocks;
            const auto sees = [&](int q) { return sights[q].begin < end && sights[q].end > start; };
            const auto reads_same_keys = [&](int a, int b) {
                return tables[a] == tables[b] || (std::min(sights[a].end, sights[b].end) >= end && same_span(tables[a] + block, tables[b] + block));
            };
            for (int first = 0, stop = 1; first < task.size; first = stop++) {
                if (!sees(first)) continue;
                while (stop < task.size && sees(stop) && reads_same_keys(stop - 1, stop)) ++stop;
                Span<Format> span{cache, tables[stop - 1], task.kv_head, start, softcap, true, sights[stop - 1].end};
                attend_to(span, queries + first * width, sights + first, stop - first, fresh, [&](int q, Partial partial) {
                    task.kept < 0 ? totals[first + q].merge(partial) : kept[task.kept + (index - task.first_span) * task.size + first + q].assign(partial);
                });
            }
        }
        for (int q = 0; task.kept < 0 && q < task.size; ++q) finish(totals[q], task, q);
    }

    // Calls `take(query, partial)` for each.
    template <class Take>
    [[gnu::noinline]] void attend_to(Span<Format>& span, const Operand* queries, const Sight* sights, int count, Partial spare, const Take& take) const {
        const Sight seen{sights[0].begin, sights[count - 1].end};
        const auto for_each_tile = [&](int most, const auto& attend_tile) {
            for (int tile = 0, tiles = divide_up(count, most); tile < tiles; ++tile, span.is_cold = false) {
                const int first = count * tile / tiles, height = count * (tile + 1) / tiles - first;
                attend_tile(queries + first * spare.width, sights + first, height);
                for (int q = 0; q < height; ++q) take(first + q, spare[q]);
            }
        };
        if constexpr (kHasAmx && !Format::kScaled) {
            if (AmxSpan::serves(cache.heads)) {
                const amx::Scope scope;
                const AmxSpan wide(span, seen);
                return for_each_tile(AmxSpan::kQueries, [&](auto... tile) { wide.attend(tile..., spare); });
            }
        }
        const auto attend_with = [&](const auto& kernel) {
            for_each_tile(kTileRows, [&](auto* own, auto* sight, int height) {
                with_constant<kTileRows>(height, [&]<int Height>() { kernel.template attend<Height>(own, sight, spare); });
            });
        };
        if constexpr (!kIsFixed) attend_with(span);
        else attend_with(FixedSpan<Format>(span, seen));
    }

    void merge_pieces(const Task& task, const Batch& batch, Partial kept) const {
        thread_local Scratch scratch;
        const Partial total{scratch.get<float>(Partial::floats(kept.width)), kept.width};
        for (int q = 0; task.kept >= 0 && q < task.size; ++q) {
            total.clear();
            const Sight sight = sight_of(task.first + q, batch);
            for (int span = sight.begin / kSpanTokens; span * kSpanTokens < sight.end; ++span) total.merge(kept[task.kept + (span - task.first_span) * task.size + q]);
            finish(total, task, q);
        }
    }
};

}  // namespace aviary::AVIARY_ISA
