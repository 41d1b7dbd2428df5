/** Faults around a commit that fails. Chance meets them too seldom, so each has a scenario. */
import type { Mutation } from '../mutation.js'

const scenario = (name: string): string[] => ['test/engine/commits.test.ts', '-t', name]

export const mutations: Mutation[] = [
  {
    name: 'no fence for a commit past its lease',
    file: 'model/endings.ts',
    right: 'return ended === record ? undefined : ended',
    wrong: 'return undefined',
    caughtBy: scenario('a route is fenced'),
  },
  {
    name: "a step's failed commit taken for its value",
    file: 'engine/running/executor.ts',
    right: 'const result = isDeclared ?',
    wrong: 'const result = isDeclared || name !== WHOLE ?',
    caughtBy: scenario('a step is fenced'),
  },
  {
    name: 'the rollback of an empty transaction taken for proof',
    file: 'engine/running/transaction.ts',
    right: "use !== 'wrote-nothing'",
    wrong: 'true',
    caughtBy: ['test/engine/work/empty-transactions.test.ts', '-t', 'throws after a wait'],
  },
  {
    name: 'a rolled-back 4xx passed on',
    file: 'http/answer/answers.ts',
    right: 'if (!withheld || (',
    wrong: 'if (!withheld || status === 402 || (',
    caughtBy: scenario('takes its decline'),
  },
]
