import { spawn } from 'node:child_process'
import { randomBytes, randomUUID } from 'node:crypto'
import { once as eventOf } from 'node:events'
import { appendFileSync, createReadStream, openSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { createOnce, openMemory, openStore } from '../dist/index.js'
import { sql } from '../harness/postgres.js'
import { CLI, scratchFolder } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import { decodeRecord, encodeRecord } from '../src/engine/storage/codec.js'
import { lookupsOf } from '../src/engine/storage/filing.js'
import type { Row } from '../src/engine/storage/store.js'
import { idsOf } from '../src/engine/trail.js'
import type { KeyRecord } from '../src/model/record.js'
import { packKey } from '../src/stores/kit/index.js'
import { TENANT } from './payment.js'
import type { Verdict } from './rounds.js'
import { OUTCOME } from './rows.js'

const DAY = 86_400_000
const PLANTED = 100
const KEYS_AT_ONCE = 20_000
const logger = { info() {}, warn() {}, error() {} }

/** `unavez reconcile --json` on a day's statement, nearly all of whose lines are ours: its time, memory and results. */
export async function reconcileStatement(count: number): Promise<Verdict[]> {
  const { url } = await startStore('postgres')
  const [file, output] = ['statement.csv', 'results.json'].map((name) => join(scratchFolder(), name)) as [
    string,
    string,
  ]
  writeFileSync(file, 'Settlement report\nTransaction,Created,Type,Currency,Gross,Our ID,Expected\n')
  const expected: string[] = []
  const write = (result: string, ids: readonly string[]): void => {
    const lines = ids.map(
      (id) => `txn_${expected.push(result)},2027-01-02 10:11:12,Settled,USD,50.00,${id},${result}\n`,
    )
    appendFileSync(file, lines.join(''))
  }

  const planted = await plant(url)
  const strangers = Math.floor(count / 100)
  // The two lines of each double are at the two ends of the file.
  write('paid-twice', planted.doubles)
  await fill(url, count - strangers - 4 * PLANTED, (ids) => write('agrees', ids))
  write('not-ours', Array.from({ length: strangers }, newReference))
  write('settles', planted.doubts)
  write('contradicts', planted.denied)
  write('paid-twice', planted.references)

  const flags = ['--store', url, '--match', 'Our ID', '--paid', 'Type=Settled', '--json']
  const { code, seconds, megabytes } = await measure(['reconcile', file, ...flags], output)
  let right = 0
  for await (const text of createInterface(createReadStream(output))) {
    const { line, result } = text.startsWith('{') ? JSON.parse(text.replace(/,$/, '')) : { line: 0, result: '' }
    if (expected[line - 3] === result) right++
  }
  return [
    {
      measure: `PostgreSQL, a statement of ${count.toLocaleString('en')} lines, with ${PLANTED} each of doubles, contradictions and doubts`,
      target: '< 120 s, < 500 MB, all right',
      measured: `${seconds.toFixed(1)} s, ${megabytes} MB, and ${right.toLocaleString('en')} lines right`,
      met: seconds < 120 && megabytes < 500 && right === count && code === 1,
    },
  ]
}

const newReference = (): string => `ch_${randomBytes(12).toString('hex')}`

/** These keys are made by real runs. */
async function plant(url: string): Promise<Record<'doubles' | 'references' | 'doubts' | 'denied', string[]>> {
  const store = await openStore(url)
  const once = createOnce({ store, tenant: TENANT, resumable: true, logger })
  const references = Array.from({ length: PLANTED }, newReference)
  const charge = async (work: () => string, isRefusal = false): Promise<string> => {
    let stepId = ''
    const send = ({ id }: { id: string }): string => {
      stepId = id
      return work()
    }
    const options = { reference: (value: string) => value, classifyError: () => isRefusal }
    await once(randomUUID(), {}, ({ step }) => step('charge', send, options)).catch(() => {})
    return stepId
  }
  const fail = (): never => {
    throw new Error('The provider failed')
  }
  const doubles = await Promise.all(references.map((reference) => charge(() => reference)))
  const doubts = await Promise.all(references.map(() => charge(fail)))
  const denied = await Promise.all(references.map(() => charge(fail, true)))
  await once.close()
  await store.close()
  return { doubles, references, doubts, denied }
}

/** A completed route's key, and a completed operation of three steps, as the engine wrote them. */
async function samples(): Promise<[plain: KeyRecord, stepped: KeyRecord]> {
  const store = openMemory()
  const once = createOnce({ store, tenant: TENANT, resumable: true })
  await once('sample', {}, async ({ step }) => {
    await step('hold', () => 1)
    await step('charge', newReference, { reference: (value) => value })
    return step('capture', () => 1)
  })
  await once.close()
  const stepped = (await store.get({ tenant: TENANT, key: 'sample' })).row as Row
  return [decodeRecord({ ...stepped, body: OUTCOME.body }), decodeRecord(stepped)]
}

/**
 * Copies of the samples under new ids, spread over a day. A third each are named by their operation id, a step's id and a
 * reference. The indexes are built afterwards, which is far quicker.
 */
async function fill(url: string, count: number, onKeys: (ids: string[]) => void): Promise<void> {
  const [plain, stepped] = await samples()
  const since = Date.now() - DAY
  const indexes = await sql<{ indexdef: string }>(
    url,
    "select indexdef from pg_indexes where indexname in ('unavez_keys_lookup', 'unavez_keys_closed_expiry')",
  )
  await sql(
    url,
    `alter table unavez_keys drop constraint unavez_keys_pkey; alter table unavez_lookups drop constraint unavez_lookups_pkey;
     drop index unavez_keys_lookup, unavez_keys_closed_expiry`,
  )
  let inserting: Promise<unknown> | undefined
  for (let first = 0; first < count; first += KEYS_AT_ONCE) {
    const keys = Array.from({ length: Math.min(KEYS_AT_ONCE, count - first) }, (_, index) => {
      const at = first + index
      const claimedAt = since + Math.floor((at * DAY) / count)
      const record = copyAt(at % 3 === 0 ? plain : stepped, claimedAt)
      const [own, , charge] = idsOf(record)
      const id = [own?.id, charge?.id, charge?.reference][at % 3] as string
      return { id, claimedAt, body: encodeRecord(record), lookups: `{${lookupsOf(record)}}` }
    })
    onKeys(keys.map(({ id }) => id))
    await inserting
    inserting = sql(
      url,
      `insert into unavez_keys (key, tenant, revision, open, claimed_at, written_at, kept_until, body, lookup, more_lookups)
       select key, '${TENANT}', 1, false, at, at, at + ${90 * DAY}, body, (list::int[])[1], nullif((list::int[])[2:], '{}')
       from unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::text[]) keys (key, at, body, list)`,
      [
        keys.map(() => packKey(randomUUID())),
        keys.map(({ claimedAt }) => claimedAt),
        keys.map(({ body }) => body),
        keys.map(({ lookups }) => lookups),
      ],
    )
  }
  await inserting
  for (const statement of [
    'truncate unavez_lookups; insert into unavez_lookups select unnest(more_lookups), key, tenant from unavez_keys',
    'alter table unavez_keys add primary key (key, tenant)',
    'alter table unavez_lookups add primary key (lookup, key, tenant)',
    ...indexes.map(({ indexdef }) => indexdef),
  ])
    await sql(url, `set maintenance_work_mem = '1GB'; ${statement}`)
  for (const statement of ['vacuum analyze', 'checkpoint']) await sql(url, statement)
}

/** Its operation id holds this time, as one that was made then would. */
function copyAt(sample: KeyRecord, time: number): KeyRecord {
  const [random, digits] = [randomUUID(), (time >>> 8).toString(16).padStart(6, '0')]
  const operationId = `${random.slice(0, 9)}${digits.slice(0, 4)}-4${digits.slice(4)}${random.slice(17)}`
  const reference = `ch_${random.replaceAll('-', '').slice(-24)}`
  const trail = sample.trail.map((trace) => ({ ...trace, operationId, reference: trace.reference && reference }))
  return { ...sample, operationId, trail }
}

async function measure(args: string[], output: string): Promise<{ code: number; seconds: number; megabytes: number }> {
  const startedAt = performance.now()
  const command = spawn(process.execPath, [CLI, ...args], { stdio: ['ignore', openSync(output, 'w'), 'inherit'] })
  let megabytes = 0
  const sampling = setInterval(() => {
    const kibibytes = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${command.pid}/status`, 'utf8'))?.[1]
    if (kibibytes) megabytes = Math.round((Number(kibibytes) * 1024) / 1e6)
  }, 50)
  const [code] = await eventOf(command, 'exit').finally(() => clearInterval(sampling))
  return { code, seconds: (performance.now() - startedAt) / 1000, megabytes }
}
