/** A person's change to one key, and what comes of it. The rules for each change are in the model. */

import { afterCancel, cancelAdvice } from '../../engine/cancels.js'
import { infoOf, type KeyInfo } from '../../engine/key-info.js'
import { type Duration, toMilliseconds } from '../../engine/options.js'
import type { Parts } from '../../engine/parts.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import { isStorableName, type KeyId } from '../../engine/storage/store.js'
import { secretIdOf } from '../../engine/storage/vault.js'
import { statusIn } from '../../http/response.js'
import { callOff, objectionToCancel } from '../../model/cancels.js'
import { current } from '../../model/claims.js'
import { forceFree, isContradicted, markHandled, markTaken, type Signature } from '../../model/overrides.js'
import type { KeyRecord, Snapshot } from '../../model/record.js'
import type { Objection } from '../../model/verdicts.js'

export type KeyParts = Pick<Parts, 'runtime' | 'events' | 'records' | 'vault' | 'payloads'>

type Refusal =
  Objection | 'not-freeable' | 'running' | 'changed' | 'not-forgotten' | 'not-contradicted' | 'not-cancellable'

export type KeyChange =
  | { readonly done: true; readonly key: KeyInfo }
  | { readonly done: false; readonly refusal: 'not-found' }
  | {
      readonly done: false
      readonly refusal: Refusal
      readonly key: KeyInfo
      /** With `not-cancellable`: why, and what can be done instead. */
      readonly advice?: string
    }

export const NOT_FOUND: KeyChange = { done: false, refusal: 'not-found' }

export interface ChangeOptions extends Signature {
  /** The `revision` of the key as it was looked at. The change is refused if the key has been written since. */
  readonly revision?: number | undefined
  /** Checks everything and writes nothing. The answer has the key as it would be. */
  readonly dryRun?: boolean | undefined
}

/** Gives the record to write, the reason not to, or undefined if the key is as it should be already. */
type Edit = (record: KeyRecord | undefined, now: number) => KeyRecord | Refusal | undefined

/** Applies an edit by compare-and-swap, so that what it checks still holds when it is written. */
export async function changeKey(
  records: Records,
  seen: Snapshot,
  { revision, dryRun }: Pick<ChangeOptions, 'revision' | 'dryRun'>,
  edit: Edit,
): Promise<KeyChange> {
  let edited = undefined as ReturnType<Edit>
  const result = await records.update(seen, (latest) => {
    const record = current(latest)
    edited = edit(record, latest.now)
    if (typeof edited === 'object' && revision !== undefined && record?.revision !== revision) edited = 'changed'
    return typeof edited === 'object' && !dryRun ? edited : undefined
  })
  const record = dryRun && typeof edited === 'object' ? edited : current(result)
  if (!record) return NOT_FOUND
  const key = infoOf(record)
  return typeof edited === 'string' ? { done: false, refusal: edited, key } : { done: true, key }
}

export function checkSignature(signature: Signature): Signature {
  const [by, reason] = [signature.by?.trim(), signature.reason?.trim()]
  if (!by || by.length > 200) throw new RangeError('by must name who acts, in 1 to 200 characters')
  if (!reason || reason.length > 1000) throw new RangeError('reason must say why, in 1 to 1000 characters')
  return { by, reason }
}

export interface FreeOptions extends ChangeOptions {
  /** The status that was looked into. A key that another status completed is refused. */
  readonly status?: number | undefined
}

export interface MarkOptions extends ChangeOptions {
  /** For how long from now the key stays taken. Default 90 days. */
  readonly retention?: Duration | undefined
}

export interface CancelKeyOptions extends ChangeOptions {
  /** False if somebody has put things right by hand. There is no default. */
  readonly undo: boolean
}

/** A key that does not exist is not taken, since only its service knows its terms. `markTaken` does that. */
export async function cancelKey(
  parts: KeyParts,
  id: KeyId,
  options: CancelKeyOptions,
  noUndo: string,
): Promise<KeyChange> {
  const { records } = parts
  const signature = checkSignature(options)
  const undoes = options.undo
  if (typeof undoes !== 'boolean') {
    throw new TypeError('Choose undo: true, to undo the finished steps, or undo: false, if it was put right by hand')
  }
  let last = {} as { found?: KeyRecord; next?: KeyRecord | undefined; advice?: string }
  const change = await changeKey(records, await records.read(id), options, (found, now) => {
    if (!found) return undefined
    const objection = objectionToCancel(found, undoes)
    if (objection === 'running') return objection
    last = objection
      ? { advice: cancelAdvice(found, objection, noUndo) }
      : { found, next: callOff(found, { ...signature, undoes }, now) }
    return objection ? 'not-cancellable' : last.next
  })
  const { found, next, advice = '' } = last
  if (!change.done) return change.refusal === 'not-cancellable' ? { ...change, advice } : change
  if (found && !options.dryRun) await afterCancel(parts, next ?? found, next !== undefined)
  return change
}

export async function freeKey(parts: KeyParts, id: KeyId, options: FreeOptions): Promise<KeyChange> {
  const { records, payloads, runtime } = parts
  const signature = checkSignature(options)
  let before: KeyRecord | undefined
  const change = await changeKey(records, await records.read(id), options, (record, now) => {
    if (!record) return undefined
    before = record
    if (record.state === 'completed' && isContradicted(record)) return 'contradicted'
    const status = statusOf(parts, record)
    if (options.status !== undefined && status !== options.status) return 'not-freeable'
    const secretId = record.payload ? secretIdOf(record.payload) : ''
    const freeing = { ...signature, status, secretId, attemptId: runtime.uuid() }
    return forceFree(record, freeing, now) ?? 'not-freeable'
  })
  // Nobody can read the chunks any more. If they cannot be dropped now, they go when they expire.
  if (change.done && !options.dryRun && before) await payloads.discardResult(before).catch(() => {})
  return change
}

/** Undefined unless the key stores a response. Throws without the secret that encrypted it. */
export function statusOf({ payloads }: KeyParts, record: KeyRecord): number | undefined {
  return record.payload && statusIn(payloads.locate(record, record.payload).beginning)
}

export async function markKeyTaken(
  { records, runtime }: KeyParts,
  { tenant, key }: KeyId,
  options: MarkOptions,
): Promise<KeyChange> {
  if (!isStorableName(tenant) || isNoteTenant(tenant) || !isStorableName(key)) {
    throw new RangeError('A tenant and a key are each text of 1 to 255 characters')
  }
  const retentionMs = toMilliseconds('retention', options.retention ?? '90d')
  const taking = { tenant, key, ...checkSignature(options), retentionMs, operationId: runtime.uuid() }
  const seen = await records.read({ tenant, key })
  return changeKey(records, seen, options, (record, now) => markTaken(record, taking, now) ?? 'not-forgotten')
}

export async function markKeyHandled({ records }: KeyParts, id: KeyId, options: ChangeOptions): Promise<KeyChange> {
  const signature = checkSignature(options)
  return changeKey(records, await records.read(id), options, (record, now) => {
    // A write to a running key would renew its lease.
    if (record?.state === 'running') return 'running'
    return record && (markHandled(record, signature, now) ?? 'not-contradicted')
  })
}
