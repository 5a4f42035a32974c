/* The operations that C's operators spell alike for one lane and for a vector. Needs vf and vb. */
#ifndef BALUN_EMIT_KERNELS_OPERATORS_H
#define BALUN_EMIT_KERNELS_OPERATORS_H

INLINE vf v_neg(vf a) {
    return -a;
}
INLINE vf v_add(vf a, vf b) {
    return a + b;
}
INLINE vf v_sub(vf a, vf b) {
    return a - b;
}
INLINE vf v_mul(vf a, vf b) {
    return a * b;
}
INLINE vf v_div(vf a, vf b) {
    return a / b;
}
INLINE vb v_eq(vf a, vf b) {
    return a == b;
}
INLINE vb v_ne(vf a, vf b) {
    return a != b;
}
INLINE vb v_lt(vf a, vf b) {
    return a < b;
}
INLINE vb v_le(vf a, vf b) {
    return a <= b;
}
INLINE vb b_and(vb a, vb b) {
    return a & b;
}
INLINE vb b_or(vb a, vb b) {
    return a | b;
}
INLINE vb b_xor(vb a, vb b) {
    return a ^ b;
}

#endif
