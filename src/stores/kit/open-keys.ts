import { UnreadableRecordError } from '../../engine/storage/errors.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import type { RowQuery } from '../../engine/storage/store.js'
import type { Snapshot } from '../../model/record.js'

const PAGE = 200

/** The open keys. A damaged one is left out, since nothing runs on it. */
export async function* openKeys(records: Records, filter: Pick<RowQuery, 'untallied'> = {}): AsyncGenerator<Snapshot> {
  let after: string | undefined
  do {
    const { now, rows, next } = await records.list({ ...filter, open: true, keysOnly: true, after, limit: PAGE })
    for (const row of rows.filter(({ tenant }) => !isNoteTenant(tenant))) {
      try {
        yield { now, record: records.decode(row) }
      } catch (error) {
        if (!(error instanceof UnreadableRecordError)) throw error
      }
    }
    after = next
  } while (after !== undefined)
}
