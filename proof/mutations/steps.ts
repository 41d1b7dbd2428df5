/** Faults in the handling of steps. */
import type { Mutation } from '../mutation.js'

export const mutations: Mutation[] = [
  {
    name: 'a start that is not durable',
    file: 'engine/running/step-runner.ts',
    right: 'if (await this.start(terms, next.move)) return await this.perform(work)',
    wrong: 'void this.start(terms, next.move).catch(() => {}); return await this.perform(work)',
  },
  {
    name: 'a status that erases finished steps',
    file: 'model/endings.ts',
    right: 'ending.startsOver &&',
    wrong: "(ending.startsOver || ending.reason?.cause.startsWith('status-')) &&",
  },
  {
    name: 'a caught doubt',
    file: 'engine/running/step-runner.ts',
    right: 'const { result, saved, sealed } = await executor.end(name, wanted)',
    wrong: `const caught: Result = wanted.outcome === 'unknown' ? { ...wanted, outcome: 'not-executed' } : wanted
      const { result, saved, sealed } = await executor.end(name, caught)`,
    caughtAs: 'false answer',
  },
  {
    name: 'a repeat past the window',
    file: 'model/record.ts',
    right: 'effect.firstStartedAt ?? record.claimedAt',
    wrong: 'effect.firstStartedAt ? Infinity : record.claimedAt',
  },
  {
    name: 'one id for two steps',
    file: 'engine/step-id.ts',
    right: ': name)',
    wrong: ": 'step')",
    caughtAs: 'false value',
  },
  {
    name: 'changed code that starts its own steps',
    file: 'model/steps.ts',
    right: "return { move: 'mismatch', step }",
    wrong: "return { move: 'start' }",
  },
  {
    name: 'a final answer that passes over a step',
    file: 'engine/running/step-runner.ts',
    right: 'if (passedOver && isAnswer)',
    wrong: "if (passedOver?.state === 'running')",
    caughtAs: 'false answer',
  },
]
