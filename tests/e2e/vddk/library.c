/* A stand-in for VMware's libvixDiskLib: enough of its interface for nbdkit's VDDK plugin to read local files.
 * They lie in the library's own directory, under the last part of the name that is asked for. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, FAILED = 1, STARTED = 25000, SECTOR = 512 };
typedef uint64_t status;
typedef void logger(const char *, va_list);

struct connect_params { char *machine, *server, *thumbprint; long reserved; int kind; char *user, *password; };
struct info { uint32_t geometries[6]; uint64_t sectors; int adapter, links; char *parent, *uuid; uint32_t sizes[2]; };
struct blocks { uint32_t count; struct { uint64_t start, sectors; } each[]; };

static logger *log_line;
static char *directory;

static void say(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  log_line(format, arguments);
  va_end(arguments);
}

status VixDiskLib_InitEx(uint32_t major, uint32_t minor, logger *log, logger *warn, logger *panic, char *libdir) {
  log_line = log;
  directory = strdup(libdir);
  say("VMware VixDiskLib (%s) Release build-1", "8.0.3");
  return OK;
}

status VixDiskLib_ConnectEx(struct connect_params *params, char read_only, char *snapshot, char *modes, void **made) {
  *made = directory;
  return read_only && params->thumbprint && !strcmp(params->password, PASSWORD) ? OK : FAILED;
}

status VixDiskLib_Open(void *connection, char *name, uint32_t flags, intptr_t *disk) {
  char path[4096];
  snprintf(path, sizeof path, "%s%s", directory, strrchr(name, '/'));
  say("DISKLIB-LINK  : Opened 'vpxa-nfcssl://%s@esx1.test:902' (0xa): custom", name);
  return (*disk = open(path, O_RDONLY)) < 0 ? FAILED : OK;
}

status VixDiskLib_GetInfo(intptr_t disk, struct info **info) {
  *info = calloc(1, sizeof **info);
  **info = (struct info){.sectors = lseek(disk, 0, SEEK_END) / SECTOR, .sizes = {SECTOR, SECTOR}};
  return OK;
}

status VixDiskLib_Read(intptr_t disk, uint64_t start, uint64_t sectors, void *buffer) {
  return pread(disk, buffer, sectors * SECTOR, start * SECTOR) == sectors * SECTOR ? OK : FAILED;
}

status VixDiskLib_ReadAsync(intptr_t disk, uint64_t start, uint64_t sectors, void *buffer, void done(void *, status),
                            void *data) {
  done(data, VixDiskLib_Read(disk, start, sectors, buffer));
  return STARTED;
}

/* A chunk counts as allocated unless it is all zeros. */
status VixDiskLib_QueryAllocatedBlocks(intptr_t disk, uint64_t start, uint64_t sectors, uint64_t chunk,
                                       struct blocks **found) {
  struct blocks *blocks = *found = calloc(1, sizeof *blocks + sectors / chunk * sizeof *blocks->each);
  char buffer[chunk * SECTOR];
  for (uint64_t at = start; at < start + sectors; at += chunk) {
    if (VixDiskLib_Read(disk, at, chunk, buffer)) return FAILED;
    if (buffer[0] || memcmp(buffer, buffer + 1, sizeof buffer - 1)) {
      blocks->each[blocks->count].start = at;
      blocks->each[blocks->count++].sectors = chunk;
    }
  }
  return OK;
}

void *VixDiskLib_AllocateConnectParams(void) { return calloc(1, 1024); }
char *VixDiskLib_GetErrorText(void) { return "the stand-in refuses"; }
char *VixDiskLib_GetTransportMode(void) { return "nbdssl"; }
char *VixDiskLib_ListTransportModes(void) { return "nbdssl"; }

#define RETURNS(name, result) status VixDiskLib_##name(void) { return result; }
RETURNS(Close, OK) RETURNS(Disconnect, OK) RETURNS(Exit, OK) RETURNS(Flush, OK) RETURNS(Wait, OK)
RETURNS(FreeBlockList, OK) RETURNS(FreeConnectParams, OK) RETURNS(FreeErrorText, OK) RETURNS(FreeInfo, OK)
RETURNS(Create, FAILED) RETURNS(Write, FAILED) RETURNS(WriteAsync, FAILED)
