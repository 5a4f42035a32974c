/* The files of every kernels/ folder, built into the library under their paths from src/. */
#ifndef BALUN_EMIT_EMBEDDED_H
#define BALUN_EMIT_EMBEDDED_H

typedef struct EmbeddedFile {
    const char *name, *text;
} EmbeddedFile;

/* Ends with a null name. */
extern const EmbeddedFile embedded_files[];

#endif
