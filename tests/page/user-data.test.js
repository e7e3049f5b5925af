import assert from "node:assert/strict";
import { test } from "node:test";

import { createHistory } from "../../service/page/review/history.js";
import { listJobIdsWithUnsavedWork, storeUnsavedWork } from "../../service/page/review/unsaved-work.js";
import { state } from "../../service/page/state.js";
import { claimUserData } from "../../service/page/user-data.js";

globalThis.location = { href: "#?search=P1" };
globalThis.history = {
  state: null,
  replaceState(entryState, _, href) {
    [this.state, location.href] = [entryState, href];
  },
};

test("the same user keeps their work, and another user gets none of it, not even by going back", () => {
  const summariseData = () => [
    listJobIdsWithUnsavedWork(),
    state.worklistQuery,
    state.selectedJobs.size,
    location.href,
  ];
  claimUserData("alice");
  storeUnsavedWork("job", { history: createHistory({}) });
  Object.assign(state, { worklistQuery: "search=P1", selectedJobs: new Map([["job", {}]]) });
  claimUserData("alice");
  assert.deepEqual(summariseData(), [["job"], "search=P1", 1, "#?search=P1"]);

  claimUserData("bob");
  assert.deepEqual(summariseData(), [[], "", 0, "#"]);
  history.replaceState({ owner: "alice" }, "", "#?search=P1");
  claimUserData("bob");
  assert.equal(location.href, "#");
});
