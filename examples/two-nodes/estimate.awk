BEGIN {
    srand(seed + 1)
    for (i = 0; i < samples; i++) inside += rand() ^ 2 + rand() ^ 2 < 1
    printf "pi is about %.3f\n", 4 * inside / samples
}
