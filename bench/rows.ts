import { randomUUID } from 'node:crypto'
import type { Engine } from '../src/engine/engine.js'
import { packResponse } from '../src/http/response.js'
import type { RowWrite, Store, StoredResponse } from '../src/index.js'
import { pay, TENANT } from './payment.js'

/** The built engine, with the source's types: those of the package leave out its internals. */
const built: typeof import('../src/engine/engine.js') = await import(`${'../dist/engine/engine.js'}`)
const { openMemory }: typeof import('../src/index.js') = await import(`${'../dist/index.js'}`)

const RESPONSE: StoredResponse = {
  status: 201,
  headers: { 'content-type': 'application/json; charset=utf-8' },
  body: Buffer.from(JSON.stringify(pay({ reference: randomUUID(), amount: 125_000 }))),
}
/** What any design would have to keep: the status, the headers and the body. */
export const RESPONSE_BYTES = 2 + JSON.stringify(RESPONSE.headers).length + RESPONSE.body.length

export function engineOn(store: Store, sweepInterval = '1h'): Engine {
  return new built.Engine({ kind: 'http', reconcile: undefined, usualNamings: [''] }, { store, sweepInterval })
}

export async function claimAndComplete(engine: Engine, payload?: Uint8Array): Promise<void> {
  const fingerprint = '0123456789'.repeat(4)
  const decision = await engine.decide({
    tenant: TENANT,
    key: randomUUID(),
    fingerprint,
    labels: {},
    route: 'POST /pay',
    methodAndPath: 'POST /pay',
    wait: false,
    rules: { naming: '', ignore: [] },
    terms: {
      resumable: false,
      transactional: false,
      timeoutMs: 120_000,
      graceMs: 300_000,
      retentionMs: 90 * 86_400_000,
      repeatableMs: 0,
    },
  })
  if (decision.kind !== 'run') throw new Error(`A new key was ${decision.kind}`)
  await decision.attempt.finish({ outcome: 'executed', payload: payload ?? packResponse(RESPONSE) })
}

/** The two rows that the engine writes for one key. */
export const [CLAIM, OUTCOME] = await (async (): Promise<[RowWrite, RowWrite]> => {
  const [store, rows] = [openMemory(), [] as RowWrite[]]
  const noted = (row: RowWrite): RowWrite => rows[rows.push(row) - 1] as RowWrite
  await claimAndComplete(
    engineOn({
      ...store,
      insert: (row) => store.insert(noted(row)),
      swap: (row, expected) => store.swap(noted(row), expected),
    }),
  )
  return rows as [RowWrite, RowWrite]
})()
