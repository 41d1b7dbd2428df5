/** What one key says to a line of a statement that names it. */
import { LIKENESS, type Likeness, matchIn } from '../../engine/find.js'
import { lookupOf, lookupOfId, lookupsOfIds } from '../../engine/storage/filing.js'
import type { KeyId } from '../../engine/storage/store.js'
import type { UsedId } from '../../engine/trail.js'
import { effectInDoubt, isKnownExecuted, isOpen, type KeyRecord, WHOLE } from '../../model/record.js'
import { hasProof } from '../../model/statements.js'
import { type KeyParts, statusOf } from '../keys/changes.js'

export const RESULTS = ['not-ours', 'agrees', 'settles', 'paid-twice', 'contradicts', 'ambiguous'] as const
export type Result = (typeof RESULTS)[number]

/** One thing that may be paid once. Of an ambiguous line, only its key. */
export interface PaidEffect extends KeyId {
  readonly step?: string | undefined
  readonly operationId?: string | undefined
}

export interface Finding {
  readonly result: Result
  readonly effect: PaidEffect
}

/** What a statement's column is compared with. */
export interface Against {
  readonly kind: 'id' | 'key' | 'label'
  /** A text can match only the keys that have its number. */
  numberOf(text: string): number
  numbersOf(record: KeyRecord, ids: readonly UsedId[]): readonly number[]
  /** Which of the key's ids the text stands for. */
  match(record: KeyRecord, ids: readonly UsedId[], text: string): Named | undefined
}

interface Named {
  readonly ids: readonly UsedId[]
  readonly likeness: Likeness
}

export const AGAINST_IDS: Against = {
  kind: 'id',
  numberOf: lookupOfId,
  numbersOf: (_record, ids) => lookupsOfIds(ids),
  match: matchIn,
}

export const AGAINST_KEY: Against = {
  kind: 'key',
  numberOf: lookupOf,
  numbersOf: ({ key }) => [lookupOf(key)],
  match: ({ key }, ids, text) => (key === text ? everyRun(ids, LIKENESS.same) : undefined),
}

export function againstLabel(name: string): Against {
  const labelOf = ({ labels }: KeyRecord): string[] => (Object.hasOwn(labels, name) ? [labels[name] as string] : [])
  return {
    kind: 'label',
    numberOf: lookupOf,
    numbersOf: (record) => labelOf(record).map(lookupOf),
    match(record, ids, text) {
      const [label] = labelOf(record)
      if (label?.toLowerCase() !== text.toLowerCase()) return undefined
      return everyRun(ids, label === text ? LIKENESS.same : LIKENESS.alike)
    },
  }
}

function everyRun(ids: readonly UsedId[], likeness: Likeness): Named {
  return { ids: ids.filter(({ step }) => step === undefined), likeness }
}

/** `named` are those of the key's `ids` that the line stands for, with the key's own operation id first if it is among them. */
export function findingOn(
  parts: KeyParts,
  record: KeyRecord,
  ids: readonly UsedId[],
  named: readonly UsedId[],
): Finding {
  const { tenant, key } = record
  const meant = named.flatMap((used) => (used.step === undefined ? effectsOfRun(ids, used) : used))
  const results = meant.map((used) => resultOf(parts, record, used))
  const [first] = meant as [UsedId]
  const isOwnId = named[0]?.step !== undefined || meant.every(({ step }) => step === undefined)
  const effect = { tenant, key, step: first.step, operationId: runOf(record, first) }
  // A key's earlier runs had no effect, so they do not make its one payment ambiguous.
  if (isOwnId && (meant.length === 1 || (first.step === undefined && results[0] === 'agrees'))) {
    return { result: results[0] as Result, effect }
  }
  // Whichever effect is meant, we say that it did not happen.
  if (results.every((result) => result === 'contradicts')) {
    return { result: 'contradicts', effect: meant.length === 1 ? effect : { ...effect, step: undefined } }
  }
  return { result: 'ambiguous', effect: { tenant, key } }
}

function effectsOfRun(ids: readonly UsedId[], run: UsedId): UsedId[] {
  const steps = ids.filter(({ step, operationId }) => step !== undefined && operationId === run.operationId)
  return steps.length > 0 ? steps : [run]
}

function resultOf(parts: KeyParts, record: KeyRecord, used: UsedId): Result {
  const { step, state, operationId } = used
  if (state === 'done') return step === undefined && wasRejected(parts, record) ? 'contradicts' : 'agrees'
  if (state === 'no-effect' || state === 'replaced' || !isOpen(record)) return 'contradicts'
  // An earlier reading of this line has held the key, which had been released.
  if (!effectInDoubt(record) && hasProof(record, { result: 'contradicts', operationId, step })) return 'contradicts'
  return step === undefined && record.attempt?.terms.resumable ? 'ambiguous' : 'settles'
}

/** Throws without the secret that encrypted the response. A key of `once` has none. */
function wasRejected(parts: KeyParts, record: KeyRecord): boolean {
  // What an earlier statement has proved is not our own word.
  const wasProved = record.history.some((entry) => entry.type === 'contradiction' && entry.statement)
  if ((isKnownExecuted(record) && !wasProved) || (record.rules && record.request === undefined)) return false
  return (statusOf(parts, record) ?? 0) >= 400
}

/** Plain work that a verdict gave a new id is still one effect. It goes by the id that it had until then. */
function runOf({ history, trail, operationId: latest }: KeyRecord, { step, operationId }: UsedId): string {
  const renewal = history.find((entry) => entry.type === 'verdict' && entry.newId && entry.step === undefined)
  if (step !== undefined || !renewal) return operationId
  const renewed = trail.filter(({ name, endedAt = 0 }) => name === WHOLE && endedAt >= renewal.at)
  const runs = [...renewed.map((trace) => trace.operationId), latest]
  return runs.includes(operationId) ? (runs[0] as string) : operationId
}
