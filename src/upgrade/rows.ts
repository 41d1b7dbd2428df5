/** The rows that version 0.1.0 wrote, and the open or contradicted ones of 0.2.0. They are missing from indexes until they are rewritten. */
import { systemRuntime } from '../engine/runtime.js'
import { AT, decodeRecord, encodeRecord, METHOD } from '../engine/storage/codec.js'
import { copyOf } from '../engine/storage/filing.js'
import { isNoteTenant } from '../engine/storage/notes.js'
import type { Row, RowWrite } from '../engine/storage/store.js'
import { asBuffer } from '../model/bytes.js'
import { isKept, STATES } from '../model/record.js'

/** Whether version 0.1.0 claimed this key, in whichever format it has been written since. */
export function isKeyOfFirstVersion(row: Row): boolean {
  return row.body[AT.method] === METHOD.withoutRules
}

export function needsRewrite(row: Row): boolean {
  if (isNoteTenant(row.tenant)) return false
  const format = row.body[AT.format]
  if (format !== 2) return format === 1
  // Every search reads the running keys, and a new revision would fail a transaction that is under way.
  if (STATES[row.body[AT.state] as number] === 'running') return false
  return row.open || asBuffer(row.body).includes('"type":"contradiction"')
}

/**
 * The same record with the same times, in today's format, and filed. Its revision is new, so a process of 0.1.0 that is
 * running the key can no longer write it. Undefined for a damaged record, which keeps its key taken as it is.
 */
export function rewritten(row: Row, now: number): RowWrite | undefined {
  try {
    const record = decodeRecord(row)
    // These versions let a contradiction expire.
    const open = isKept(record)
    return copyOf({ ...row, open, body: encodeRecord(record), revision: systemRuntime.revision() }, now)
  } catch {
    // Some damage shows only when the record is written, and one key must not stop the upgrade of all the others.
    return undefined
  }
}
