-- uses: common counting
-- Takes a stream and the ids to count after and up to, and returns what `count_entries` does.

return {count_entries(args[1], args[2], args[3], BATCH)}
