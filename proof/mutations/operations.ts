/** Faults in waits, cancels, undos and batches. */
import type { Mutation } from '../mutation.js'

export const mutations: Mutation[] = [
  {
    name: 'a lost early signal',
    file: 'model/claims.ts',
    right: 'signals: previous ? signalsFor(operationId, previous) : NONE,',
    wrong: 'signals: NONE,',
    caughtAs: 'lost signal',
  },
  {
    name: 'a signal and its timeout both winning',
    file: 'model/waits.ts',
    right: "if (wait?.state === 'done') return refuse(record, 'late')",
    wrong: '',
    caughtAs: 'two winners',
  },
  {
    name: 'an undo past a doubt',
    file: 'model/cancels.ts',
    right: 'addHistory({ ...unwaited, cancel },',
    wrong: "addHistory({ ...unwaited, cancel, effects: unwaited.effects.filter(({ state }) => state !== 'in-doubt') },",
    caughtAs: 'undo past a doubt',
  },
  {
    name: 'an undo past the point of no return',
    file: 'engine/work/step-options.ts',
    right: "undo === undefined ? 'none' :",
    wrong: "undo === undefined ? 'unneeded' :",
    caughtAs: 'undo past no return',
  },
  {
    name: 'an undo run twice',
    file: 'model/effects.ts',
    right: 'if (last.transactional) return',
    wrong: "if (last.transactional || last.kind === 'undo') return",
    caughtAs: 'two undos',
  },
  {
    name: 'a step that starts after a cancel',
    file: 'model/steps.ts',
    right: "if (record.cancel && wanted.kind !== 'undo' &&",
    wrong: 'if (record.cancel && isWait(wanted) &&',
    caughtAs: 'start after a cancel',
  },
  {
    name: 'a batch that starts an expired item again',
    file: 'engine/once/batch.ts',
    right: '.filter((at) => !ends[at])',
    wrong: '',
    caughtAs: 'item started again',
  },
  {
    name: 'an item that expires before its batch has seen it end',
    file: 'model/record.ts',
    right: 'record.batches.length > 0 ||',
    wrong: '',
    caughtAs: 'item started again',
  },
]
