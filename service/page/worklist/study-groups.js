// Groups the files of one drop or selection by study, so that each study becomes one job.

import { readStudyUid } from "./study-uid.js";

/**
 * @typedef {{ file: File, path: string }} PathEntry `path` is relative, has "/" separators and ends with the file name.
 * @typedef {{ name: string, files: Blob[] }} StudyGroup
 */

const READ_BATCH_SIZE = 32;

/**
 * Return one group for each study in `entries`. A file of unknown study joins the only study in its nearest directory.
 * If that directory has several, the file is omitted, or is grouped by directory if it may contain images.
 * @type {(entries: PathEntry[], signal?: AbortSignal) => Promise<StudyGroup[]>}
 */
export async function groupFilesByStudy(entries, signal) {
  /** @type {(string | null)[]} */
  const uids = [];
  while (uids.length < entries.length) {
    signal?.throwIfAborted();
    const batch = entries.slice(uids.length, uids.length + READ_BATCH_SIZE);
    uids.push(...(await Promise.all(batch.map(({ file }) => readStudyUid(file)))));
  }
  /** @type {Map<string, Set<string>>} */
  const uidsByDirectory = new Map();
  for (const [index, uid] of uids.entries()) {
    for (const directory of uid ? listAncestors(entries[index].path) : [])
      uidsByDirectory.set(directory, (uidsByDirectory.get(directory) ?? new Set()).add(uid ?? ""));
  }
  const groups = Map.groupBy(entries, ({ path }, index) => {
    const ancestors = listAncestors(path);
    const [uid, ...otherUids] = ancestors.map((directory) => uidsByDirectory.get(directory)).find(Boolean) ?? ["all"];
    return uids[index] || (!otherUids.length ? uid : uids[index] === null ? null : `/${ancestors[0] || path}`);
  });
  groups.delete(null);
  return [...groups.values()].map((group) => ({ name: getGroupName(group), files: group.map(({ file }) => file) }));
}

/**
 * Return the directories that contain `path`, from the innermost to the root, "".
 * @type {(path: string) => string[]}
 */
const listAncestors = (path) =>
  path
    .split("/")
    .map((_, index, parts) => parts.slice(0, index).join("/"))
    .reverse();

/**
 * Return the innermost directory that contains all `entries` or, without one, a summary of the top-level names.
 * @type {(entries: PathEntry[]) => string}
 */
function getGroupName(entries) {
  const [{ path: firstPath }] = entries;
  if (entries.length === 1) return firstPath;
  const isCommon = (/** @type {string} */ directory) => entries.every(({ path }) => path.startsWith(`${directory}/`));
  const [firstName, ...otherNames] = new Set(entries.map(({ path }) => path.split("/")[0]));
  return listAncestors(firstPath).find(isCommon) ?? `${firstName} and ${otherNames.length} more`;
}
