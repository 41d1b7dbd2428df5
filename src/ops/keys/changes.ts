/** A person's change to one key, and what comes of it. */

import { infoOf, type KeyInfo } from '../../engine/key-info.js'
import type { Parts } from '../../engine/parts.js'
import type { Records } from '../../engine/storage/records.js'
import { current } from '../../model/claims.js'
import type { Signature } from '../../model/overrides.js'
import type { KeyRecord, Snapshot } from '../../model/record.js'
import type { Objection } from '../../model/verdicts.js'

export type KeyParts = Pick<Parts, 'runtime' | 'events' | 'records' | 'vault' | 'payloads'>

type Refusal = Objection | 'not-freeable' | 'running' | 'changed' | 'not-forgotten' | 'not-contradicted'

export type KeyChange =
  | { readonly done: true; readonly key: KeyInfo }
  | { readonly done: false; readonly refusal: 'not-found' }
  | { readonly done: false; readonly refusal: Refusal; readonly key: KeyInfo }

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
