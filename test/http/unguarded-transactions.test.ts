import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { sql, startPostgres } from '../../harness/postgres.js'
import { has } from '../../harness/programs.js'
import { openPostgres } from '../../src/stores/postgres/index.js'
import { guarded } from '../support/guarded.js'
import { latch } from '../support/http.js'

describe.skipIf(!has('postgres'))('a transaction that runs unguarded', () => {
  let url
  let store
  beforeAll(async () => {
    ;({ url } = await startPostgres())
    await sql(url, 'create table transfers (name text)')
    store = await openPostgres(url, { create: true })
  })
  afterAll(() => store.close())

  const rowsOf = async (name) => (await sql(url, 'select from transfers where name = $1', [name])).length
  const insert = ({ transaction }, name) => transaction.query('insert into transfers values ($1)', [name])
  const transfer = async (operation, _runs, request) => {
    const name = await request.text()
    await insert(operation, name)
    if (name.endsWith('throws')) throw new Error('failed')
    if (name.endsWith('aborts')) await operation.transaction.query('select 1 / 0').catch(() => {})
    return new Response(name, { status: name.endsWith('refuses') ? 429 : 201 })
  }

  test.each(['observe', 'optional', 'exempt'])('commits only with a result, in the mode %s', async (mode) => {
    const { send } = guarded({ store, mode }, transfer, { transaction: true })
    const outcome = async (ending) => {
      const name = `${mode} ${ending}`
      const status = await send(undefined, name).then(
        ({ status }) => status,
        ({ message }) => message,
      )
      return { status, rows: await rowsOf(name) }
    }
    expect({
      pays: await outcome('pays'),
      refuses: await outcome('refuses'),
      throws: await outcome('throws'),
      aborts: await outcome('aborts'),
    }).toEqual({
      pays: { status: 201, rows: 1 },
      refuses: { status: 429, rows: 0 },
      throws: { status: 'failed', rows: 0 },
      aborts: { status: 500, rows: 0 },
    })
  })

  test('commits for a duplicate too, and its key replays after the switch', async () => {
    const observing = guarded({ store, mode: 'observe' }, transfer, { transaction: true })
    await observing.send('k', 'twice')
    await observing.send('k', 'twice')
    await observing.guard.close()
    const { replayed } = await guarded({ store }, transfer, { transaction: true }).send('k', 'twice')
    expect({ replayed, rows: await rowsOf('twice') }).toEqual({ replayed: true, rows: 2 })
  })

  test.each(['answers', 'throws'])('holds the key of work that wrote elsewhere, timed out and %s', async (ending) => {
    const [key, timedOut] = [`late-${ending}`, latch()]
    const begin = async () => {
      const transaction = await store.begin()
      return { ...transaction, rollback: () => transaction.rollback().then(timedOut.open) }
    }
    const mistaken = async () => {
      await sql(url, 'insert into transfers values ($1)', [key])
      await timedOut
      if (ending === 'throws') throw new Error('failed')
      return new Response(null, { status: 201 })
    }
    const options = { store: { ...store, begin, close: async () => {} }, timeout: 1000 }
    const observing = guarded({ ...options, mode: 'observe' }, mistaken, { transaction: true })
    await observing.send(key).catch(() => {})
    await observing.guard.close()
    await guarded(options, mistaken, { transaction: true })
      .send(key)
      .catch(() => {})
    expect({ rows: await rowsOf(key) }).toEqual({ rows: 1 })
  })

  test("commits a step's writes with that step", async () => {
    const checkout = async ({ step }) => {
      await step('book', async (context) => void (await insert(context, 'booked')), { transaction: true })
      const fail = (context) => insert(context, 'undone').then(() => Promise.reject(new Error('no')))
      await step('undo', fail, { transaction: true }).catch(() => {})
      return new Response(null, { status: 201 })
    }
    const { status } = await guarded({ store, mode: 'optional' }, checkout, { resumable: true }).send(undefined)
    expect({ status, booked: await rowsOf('booked'), undone: await rowsOf('undone') }).toEqual({
      status: 201,
      booked: 1,
      undone: 0,
    })
  })
})
