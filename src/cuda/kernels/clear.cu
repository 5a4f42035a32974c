/* Zeroes the WORDS 64-bit words of CLEARED. */

KERNEL(1) {
    const Args *args = &arguments;
    const i64 word = (i64)block_index() * THREADS + thread_index();
    if (word < WORDS)
        ((u64 *)CLEARED)[word] = 0;
}
