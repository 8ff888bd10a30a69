// AVX-512 F and BW, and with -DDOT_PRODUCT its VNNI instructions too. simd.h says what each name means.
#ifndef EMULATED
#include <immintrin.h>
#endif

DECLARE_VECTORS(16, 32);
enum { TILE_VECTORS = 2, INT8_OFFSET = 128 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float maximum_of(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE Ints narrow16(Ints a, Ints b) { return (Ints)_mm512_packs_epi32((__m512i)a, (__m512i)b); }
INLINE Ints narrow8(Ints a, Ints b) { return (Ints)_mm512_packs_epi16((__m512i)a, (__m512i)b); }

INLINE void zip(Floats a, Floats b, Floats *zipped) {
    Ints places = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    zipped[0] = _mm512_permutex2var_ps(a, (__m512i)places, b);
    zipped[1] = _mm512_permutex2var_ps(a, (__m512i)(places + 8), b);
}

#ifdef DOT_PRODUCT
// Each row that is loaded serves four vectors, since Intel's cores load barely one a cycle.
enum { TILE_ROWS = 6, TILES_ABREAST = 2, INT16_IS_FASTER = 1 };
typedef Unsigned Sums8;
INLINE Unsigned dot16(Unsigned sums, Ints x, Ints w) {
    return (Unsigned)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)x, (__m512i)w);
}
INLINE Sums8 dot8(Sums8 sums, Ints x, Ints w) {
    return (Sums8)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)w);
}
INLINE Ints widen8(Sums8 sums) { return (Ints)sums; }
#else
enum { TILE_ROWS = 8, TILES_ABREAST = 1 };
enum { INT16_IS_FASTER = 0 };  // its multiplication and addition take the two ports that two FMAs would
typedef uint16_t Sums8 __attribute__((vector_size(4 * LANES)));
INLINE Unsigned dot16(Unsigned sums, Ints x, Ints w) {
    return sums + (Unsigned)_mm512_madd_epi16((__m512i)x, (__m512i)w);
}
INLINE Sums8 dot8(Sums8 sums, Ints x, Ints w) {
    return sums + (Sums8)_mm512_maddubs_epi16((__m512i)x, (__m512i)w);
}
INLINE Ints widen8(Sums8 sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#endif
