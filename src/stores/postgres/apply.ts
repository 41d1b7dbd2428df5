import type pg from 'pg'
import { nameOf, type WriteResult } from '../../core/storage/store.js'
import { type Call, LATER } from '../kit/batcher.js'
import { packKey } from '../kit/packed-key.js'

const NOTHING = new Uint8Array()

/** Any number of calls as one statement, so one round trip and one commit. `unavez_apply` defines the formats. */
export async function apply(
  via: pg.Pool | pg.PoolClient,
  schema: string,
  calls: readonly Call[],
): Promise<(WriteResult | typeof LATER)[]> {
  // Two batches that lock their rows in the same order cannot deadlock.
  const sorted = calls
    .map((call, index) => ({ call, index, name: nameOf(call.id) }))
    .sort((a, b) => Number(a.name > b.name) - Number(a.name < b.name))
  const bytes: Uint8Array[] = []
  const numbers = sorted.map(({ call: { id, write, expected } }) => {
    const [key, tenant, body] = [packKey(id.key), Buffer.from(id.tenant), write?.body ?? NOTHING]
    bytes.push(key, tenant, body)
    const values = write
      ? `${write.revision},${expected ?? null},${+write.open},${write.claimedAt ?? null},${write.lifetime}`
      : 'null,null,0,0,0'
    return `${values},${key.length},${tenant.length},${body.length}`
  })
  const { rows } = await via.query(`select ${schema}.unavez_apply($1, $2) as answers`, [
    `{${numbers}}`,
    Buffer.concat(bytes),
  ])

  const answers = Buffer.from(rows[0].answers, 'hex')
  let at = 0
  const take = (length: number): number => {
    at += length
    return at - length
  }
  const integer = (): number => Number(answers.readBigInt64BE(take(8)))
  const now = integer()
  const results: (WriteResult | typeof LATER)[] = []
  for (const { call, index } of sorted) {
    const kind = String.fromCharCode(answers.readUInt8(take(1)))
    if (kind !== 'R') {
      results[index] =
        kind === 'L' ? LATER : kind === 'W' ? { written: true, now } : { written: false, now, row: undefined }
      continue
    }
    const [revision, claimedAt, writtenAt, expiresAt] = [integer(), integer(), integer(), integer()]
    const open = answers[take(1)] === 1
    const body = answers.subarray(take(answers.readUInt32BE(take(4))), at)
    const { tenant, key } = call.id
    results[index] = {
      written: false,
      now,
      row: { tenant, key, revision, open, body, claimedAt, writtenAt, expiresAt },
    }
  }
  return results
}

export async function applyOne(via: pg.Pool | pg.PoolClient, schema: string, call: Call): Promise<WriteResult> {
  const [result] = await apply(via, schema, [call])
  return result as WriteResult
}
