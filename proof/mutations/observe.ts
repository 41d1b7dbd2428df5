/** Faults in what observe mode records. */
import type { Mutation } from '../mutation.js'

const caughtBy = (name: string): string[] => ['test/http/observe.test.ts', '-t', name]

export const mutations: Mutation[] = [
  {
    name: 'a duplicate that leaves no trace',
    file: 'engine/claiming/claimant.ts',
    right: 'obstacle === record.state &&',
    wrong: 'obstacle !== record.state &&',
    caughtBy: caughtBy('after the answers'),
  },
  {
    name: 'a key freed while a duplicate is unheard',
    file: 'model/effects.ts',
    right: 'const starts = effect.starts.filter((id) => id !== attemptId)',
    wrong: 'const starts = effect.starts.filter((id) => id !== attemptId && id === UNLISTED)',
    caughtBy: caughtBy('holds its key when it has gone silent'),
  },
  {
    name: "a duplicate that takes the place of the key's other runs",
    file: 'model/claims.ts',
    right: 'effects: [startEffect(earlier, wholeWork(), attemptId, now)]',
    wrong: 'effects: [startEffect({ ...earlier, starts: [] }, wholeWork(), attemptId, now)]',
  },
  {
    name: 'an observed key freed after one of its steps',
    file: 'engine/running/attempt.ts',
    right: 'saved && heldAs(saved) &&',
    wrong: "saved?.state === 'unknown' &&",
    caughtBy: caughtBy('hold their key'),
  },
  {
    name: 'a reused key that expires before its second request',
    file: 'model/claims.ts',
    right: 'Math.max(record.expiresAt, now + retentionMs)',
    wrong: 'record.expiresAt',
    caughtBy: caughtBy('would have expired'),
  },
]
