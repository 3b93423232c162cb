// The shape of a tile of l1/tiled.cu, and which part of the problem a block takes.
#pragma once
#include "l1/loaders.cuh"
#include "l1/strip.cuh"

template <class Strip_, Direction DIRECTION_, int THREAD_OUTPUTS_, int STRIP_THREADS_, int STAGE_CHANNELS_,
          int UNROLL_, int RESULT_PACK_, bool FULL_, int RESIDENT_BLOCKS_, bool TRIMMED_>
struct TilePolicy {
    using Strip = Strip_;
    static constexpr Direction DIRECTION = DIRECTION_;
    static constexpr int THREAD_OUTPUTS = THREAD_OUTPUTS_;  // a thread sums one strip for this many outputs
    static constexpr int STRIP_THREADS = STRIP_THREADS_;    // threads with the same strip, and other outputs
    static constexpr int STAGE_CHANNELS = STAGE_CHANNELS_;
    static constexpr int UNROLL = UNROLL_;            // of the loop over a stage's channels
    static constexpr int RESULT_PACK = RESULT_PACK_;  // results and anchors move in packs of this many
    static constexpr bool FULL = FULL_;               // the tile divides the channels and the outputs
    static constexpr int RESIDENT_BLOCKS = RESIDENT_BLOCKS_;  // that share a multiprocessor's registers
    // A block skips the taps that reach none of its strips. To keep those alike, they go over images first.
    static constexpr bool TRIMMED = TRIMMED_;

    static constexpr int STRIPS = THREADS / STRIP_THREADS,
                         OUTPUTS = round_up(THREAD_OUTPUTS, 4) * STRIP_THREADS;
    using Sources = SharedTile<STAGE_CHANNELS, STRIPS, Strip::INPUTS, Strip::PACK_WIDTH>;
    using Weights = SharedTile<STAGE_CHANNELS, OUTPUTS, Strip::TAPS, 1, true>;
    using Results = SharedTile<OUTPUTS, STRIPS, Strip::LENGTH, RESULT_PACK>;
    static constexpr int STAGE_SIZE = Sources::SIZE + Weights::SIZE;
    // A strip that holds both phases skips the taps that do not reach, so x needs no phases of its own.
    static constexpr Direction ALONG_X = Strip::PHASES > 1 ? BACKWARD : DIRECTION;

    static INLINE int own_strip() { return threadIdx.x / STRIP_THREADS; }
    // A thread's outputs come in fours, so that the threads of a strip read adjacent packs of weights.
    static INLINE int own_output(int n) {
        return n / 4 * 4 * STRIP_THREADS + 4 * int(threadIdx.x % STRIP_THREADS) + n % 4;
    }
};

struct Grid {
    Coordinate output_tile, split, strip_tile, x_phase, y_phase;
    Divisor<> multiprocessors;
    int stagger_cycles;
};

// A stage is STAGE_CHANNELS channels at one y tap and one chunk of x taps.
struct Stage {
    int channel, y_tap, x_tap;
};

template <class Tile> struct Block {
    using S = typename Tile::Strip;
    const Problem<Grid>& p;
    const int index = blockIdx.x, split = p.grid.split.of(index);
    const int first_strip = p.grid.strip_tile.of(index) * Tile::STRIPS;
    const int first_output = p.grid.output_tile.of(index) * Tile::OUTPUTS, outputs = p.outputs - first_output;
    const Phase y = y_taps(phase_of<Tile::DIRECTION>(p.y, phase_index(p.grid.y_phase, p.y)));
    const Phase x = x_taps(phase_of<Tile::ALONG_X>(p.x, phase_index(p.grid.x_phase, p.x)));

    INLINE Phase y_taps(const Phase& all) const {
        if constexpr (!Tile::TRIMMED) return all;
        return trimmed(all, position(0).y, position(Tile::STRIPS - 1).y);
    }
    INLINE Phase x_taps(const Phase& all) const {
        if constexpr (!Tile::TRIMMED) return all;
        const StripPosition first = position(0), last = position(Tile::STRIPS - 1);
        return first.y == last.y ? trimmed(all, first.x, last.x + S::LENGTH - 1) : all;
    }

    // The first tap's phase has the most taps. It goes first, so that the last wave has the short blocks.
    INLINE int phase_index(const Coordinate& phase, const Window& window) const {
        int padding = window.padding;
        int rotated = phase.of(index) + phase.extent.value - phase.extent.take(padding);
        return phase.extent.take(rotated);
    }

    // Of the block's group and first output, in an array.
    INLINE Offset corner(const Strides& strides) const {
        return p.group_offset(strides, index) + first_output * strides.output;
    }

    // Strips past the end repeat the last, so that their sources need no check.
    INLINE StripPosition position(int strip) const {
        strip = least(first_strip + strip, p.strips - 1);
        if constexpr (!Tile::TRIMMED) return p.strip_position(strip, S::LENGTH);
        const StripPosition in_image = p.strip_position(strip / p.images, S::LENGTH);
        return {strip % p.images, in_image.y, in_image.x};
    }

    // Of a strip in an array of the result's shape, from the corner.
    INLINE StripAddress address(const Strides& strides, int strip, const Phase& y, const Phase& x) const {
        const StripPosition at = position(strip);
        return {strides.of_pixel(at.image, y.first + at.y * y.step, x.first + at.x * x.step), at.x,
                first_strip + strip < p.strips && at.y < y.count ? x.count : 0};
    }

    // Split-K gives each block an equal run of the stages, but for the last.
    INLINE int chunks() const { return ceil_div(x.taps, S::TAPS); }
    INLINE int all_stages() const { return ceil_div(p.channels, Tile::STAGE_CHANNELS) * y.taps * chunks(); }
    INLINE int share() const { return p.grid.split.share(all_stages()); }
    INLINE int stages() const { return least(share(), all_stages() - split * share()); }

    INLINE Stage first_stage() const {
        const int n = split * share();
        if (n <= 0) return {};  // spares most blocks the divisions
        return {n / chunks() / y.taps * Tile::STAGE_CHANNELS, n / chunks() % y.taps, n % chunks() * S::TAPS};
    }

    INLINE void advance(Stage& stage) const {
        if ((stage.x_tap += S::TAPS) >= x.taps) stage.x_tap = 0, ++stage.y_tap;
        if (stage.y_tap == y.taps) stage.y_tap = 0, stage.channel += Tile::STAGE_CHANNELS;
    }

    INLINE int channels(const Stage& stage) const {
        return Tile::FULL ? Tile::STAGE_CHANNELS : least(Tile::STAGE_CHANNELS, p.channels - stage.channel);
    }
    INLINE int taps(const Stage& stage) const { return S::RAGGED ? x.taps - stage.x_tap : S::TAPS; }
};
