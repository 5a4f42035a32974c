#!/bin/sh
# Fails if a file in src includes one from a later layer, or one back end includes the other.
cd "$(dirname "$0")/../../src" || exit
grep -rn '^#include "[a-z]*/' . | awk -F '[/:"]' '
  BEGIN {
    count = split("base program ir lower rewrite plan emit cpu cuda runtime api model", layers, " ")
    for (i = 1; i <= count; i++) rank[layers[i]] = i
    rank["cuda"] = rank["cpu"]
  }
  {
    for (i = 1; $i !~ /^#include/; i++);
    from = $2; to = $(i + 1)
    if (from != to && !(rank[to] && rank[to] < rank[from])) {
      print "src" substr($0, 2) ": " from " may not include " to
      failed = 1
    }
  }
  END { exit failed }'
