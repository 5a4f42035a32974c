# Writes OUTPUT, a C table of the FILES (separated by commas) under their paths from ROOT.
string(REPLACE "," ";" files "${FILES}")
set(arrays "")
set(rows "")
foreach(file IN LISTS files)
  file(RELATIVE_PATH name "${ROOT}" "${file}")
  string(MAKE_C_IDENTIFIER "${name}" symbol)
  file(READ "${file}" bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND arrays "static const unsigned char ${symbol}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${name}\", (const char *)${symbol}},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"emit/embedded.h\"\n${arrays}"
     "const EmbeddedFile embedded_files[] = {\n${rows}    {0, 0}};\n")
