/** Faults in the bounds on load. `file` is under src/, and `caughtBy` goes to vitest. */
const large = (name: string): string[] => ['test/engine/storage/large-results.test.ts', '-t', name]

export const mutations = [
  {
    name: 'a record written though its chunks were not',
    file: 'engine/running/journal.ts',
    right: 'await this.renewDuring(store)',
    wrong: 'await this.renewDuring(store).catch(() => {})',
    caughtBy: large('no record names chunks'),
  },
  {
    name: 'a transaction committed without its chunks',
    file: 'engine/running/journal.ts',
    right: 'if (first) await this.renewDuring(first)',
    wrong: 'if (first) await this.renewDuring(first).catch(() => {})',
    caughtBy: large('a transaction'),
  },
  {
    name: 'a chunk that landed sent again',
    file: 'engine/storage/payloads.ts',
    right: 'if (!hasLanded) await',
    wrong: 'await',
    caughtBy: large('landed without an answer'),
  },
  {
    name: 'large saves with no turns',
    file: 'engine/storage/turns.ts',
    right: 'new Semaphore(MOST_BYTES_UNDER_WAY,',
    wrong: 'new Semaphore(Infinity,',
    caughtBy: large('behind large saves'),
  },
]
