// Reads the Study Instance UID of a DICOM image, or of the first image in a zip, tar or gzip file.

const HEADER_BYTES = 2 ** 17;
const MAX_ZIP_MEMBERS_READ = 50;
const IMAGE_MODALITIES = ["CT", "PT", "MR"];
const [MODALITY_TAG, STUDY_UID_TAG] = [0x0008_0060, 0x0020_000d];
const [ITEM_GROUP, ITEM_END_TAG, SEQUENCE_END_TAG] = [0xfffe, 0xfffe_e00d, 0xfffe_e0dd];
const DICOMDIR_GROUP = 0x0004;
const UNDEFINED_LENGTH = 0xffff_ffff;
const VR_PATTERN = /^[A-Z]{2}$/;
const LONG_VR_PATTERN = /^(O[BDFLVW]|S[QV]|U[CNRTV])$/;
const ARCHIVE_NAME_PATTERN = /\.(zip|7z|rar|tar|t?gz|bz2|xz|zst|iso)$/i;
const [ZIP_END_SIGNATURE, ZIP_ENTRY_SIGNATURE, MAX_ZIP_END_BYTES] = ["PK\x05\x06", "PK\x01\x02", 22 + 0xffff];

const byteDecoder = new TextDecoder("latin1");

/**
 * Return the Study Instance UID of `file`, "" if it may contain images whose study is unknown, or null if it contains
 * no images.
 * @type {(file: File) => Promise<string | null>}
 */
export async function readStudyUid(file) {
  const isArchive = ARCHIVE_NAME_PATTERN.test(file.name);
  try {
    for await (const header of iterateHeaders(file)) {
      const uid = parseStudyUid(header);
      if (uid || !isArchive) return uid;
    }
  } catch {
    return ""; // a damaged file is uploaded, so that the service reports the cause
  }
  return isArchive ? "" : null;
}

/**
 * Yield the first bytes of `file` or, for a zip, those of its largest members.
 * @param {File} file
 * @returns {AsyncGenerator<Uint8Array, void, void>}
 */
async function* iterateHeaders(file) {
  const magic = byteDecoder.decode(await file.slice(0, 4).bytes());
  if (magic !== "PK\x03\x04") return yield await readHeader(file, magic.startsWith("\x1f") ? "gzip" : null);
  const members = (await listZipMembers(file)).sort((a, b) => b.size - a.size);
  for (const { offset, size, isDeflated } of members.slice(0, MAX_ZIP_MEMBERS_READ)) {
    const localHeader = new DataView(await file.slice(offset, offset + 30).arrayBuffer());
    const start = offset + 30 + localHeader.getUint16(26, true) + localHeader.getUint16(28, true);
    yield await readHeader(file.slice(start, start + size), isDeflated ? "deflate-raw" : null);
  }
}

/** @type {(blob: Blob, format: CompressionFormat | null) => Promise<Uint8Array>} */
async function readHeader(blob, format) {
  if (!format) return blob.slice(0, HEADER_BYTES).bytes();
  const chunks = [];
  let size = 0;
  for await (const chunk of blob.stream().pipeThrough(new DecompressionStream(format))) {
    chunks.push(chunk);
    if ((size += chunk.length) >= HEADER_BYTES) break;
  }
  return new Blob(chunks).slice(0, HEADER_BYTES).bytes();
}

/** @param {File} file */
async function listZipMembers(file) {
  const tail = await file.slice(-MAX_ZIP_END_BYTES).bytes();
  const end = new DataView(tail.buffer, byteDecoder.decode(tail).lastIndexOf(ZIP_END_SIGNATURE));
  const [directorySize, directoryOffset] = [end.getUint32(12, true), end.getUint32(16, true)];
  const directory = await file.slice(directoryOffset, directoryOffset + directorySize).bytes();
  const members = [];
  for (let position = 0; byteDecoder.decode(directory.subarray(position, position + 4)) === ZIP_ENTRY_SIGNATURE;) {
    const entry = new DataView(directory.buffer, position);
    members.push({
      isDeflated: entry.getUint16(10, true) === 8,
      size: entry.getUint32(20, true),
      offset: entry.getUint32(42, true),
    });
    position += 46 + entry.getUint16(28, true) + entry.getUint16(30, true) + entry.getUint16(32, true);
  }
  return members;
}

/**
 * Parse the first little-endian data set in `bytes`, with explicit or implicit VRs. The result is as for readStudyUid.
 * @type {(bytes: Uint8Array) => string | null}
 */
function parseStudyUid(bytes) {
  const [text, view] = [byteDecoder.decode(bytes), new DataView(bytes.buffer)];
  const prefixIndex = text.indexOf("DICM\x02\0");
  if (prefixIndex < 0 && !/^[\x02\x08]\0/.test(text)) return null;
  for (let position = prefixIndex < 0 ? 0 : prefixIndex + 4, depth = 0; position + 12 <= bytes.length;) {
    const group = view.getUint16(position, true);
    const tag = group * 2 ** 16 + view.getUint16(position + 2, true);
    if (group === DICOMDIR_GROUP && !depth) return null;
    const vr = group === ITEM_GROUP ? "" : text.slice(position + 4, position + 6);
    const headerLength = LONG_VR_PATTERN.test(vr) ? 12 : 8;
    const length =
      headerLength === 8 && VR_PATTERN.test(vr)
        ? view.getUint16(position + 6, true)
        : view.getUint32(position + headerLength - 4, true);
    position += headerLength;
    if (tag === ITEM_END_TAG || tag === SEQUENCE_END_TAG) depth--;
    else if (length === UNDEFINED_LENGTH) depth++;
    else if (depth) position += length;
    else {
      const value = text
        .slice(position, (position += length))
        .replaceAll("\0", "")
        .trim();
      if (tag === MODALITY_TAG && value && !IMAGE_MODALITIES.includes(value)) return null;
      if (tag === STUDY_UID_TAG) return value;
    }
  }
  return "";
}
