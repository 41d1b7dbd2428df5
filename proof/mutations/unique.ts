/** Faults in holding the value of a route's `unique`. */
import type { Mutation } from '../mutation.js'

export const mutations: Mutation[] = [
  {
    name: 'a value freed while its key is in doubt',
    file: 'model/unique.ts',
    right: "case 'released':",
    wrong: "case 'released': case 'unknown':",
  },
  {
    name: 'a value that a released key does not take again',
    file: 'engine/claiming/decider.ts',
    right: 'record.unique !== undefined && request.unique !== undefined',
    wrong: 'record.unique !== undefined && request.unique !== undefined && record.claimedAt === record.writtenAt',
  },
  {
    name: "a value that is not looked for under a tenant's other names",
    file: 'engine/claiming/unique.ts',
    right: 'if (aliases.length > 0) rival',
    wrong: 'if (aliases.length < 0) rival',
  },
]
