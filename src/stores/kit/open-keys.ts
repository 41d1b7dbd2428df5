import type { Snapshot } from '../../core/model/record.js'
import { UnreadableRecordError } from '../../core/storage/errors.js'
import { isNoteTenant } from '../../core/storage/notes.js'
import type { Records } from '../../core/storage/records.js'
import type { RowQuery } from '../../core/storage/store.js'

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
