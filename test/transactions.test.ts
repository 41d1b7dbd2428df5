import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import createError from 'http-errors'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPgBouncer, startPostgres } from '../harness/postgres.js'
import { Process, until } from '../harness/processes.js'
import { has } from '../harness/programs.js'
import { idempotent } from '../src/adapters/node.js'
import { createGuard, createOnce } from '../src/index.js'
import { openPostgres } from '../src/stores/postgres/index.js'
import { guarded } from './support/guarded.js'
import { latch, post, serve, silent } from './support/http.js'

for (const pooled of [false, true]) {
  describe.skipIf(!has('postgres') || (pooled && !has('pgbouncer')))(
    pooled ? 'through PgBouncer' : 'on PostgreSQL',
    () => {
      let url
      let store
      beforeAll(async () => {
        const server = await startPostgres()
        url = (pooled ? await startPgBouncer(server) : server).url
        await sql(url, 'create table transfers (key text)')
        store = await openPostgres(url, { create: true })
      })
      afterAll(() => store.close())

      const rowsOf = async (key) => (await sql(url, 'select from transfers where key = $1', [key])).length
      const transfer = ({ transaction, key }) =>
        transaction.query('insert into transfers values ($1)', [key]).then(() => 'done')
      function onceWith(options = {}) {
        const once = createOnce({ store, tenant: 'queue', transaction: true, logger: silent, ...options })
        onTestFinished(() => once.close())
        return once
      }
      async function startServer(env = {}) {
        const child = new Process(process.execPath, ['test/fixtures/transaction-server.js'], {
          env: { DATABASE_URL: url, ...env },
        })
        onTestFinished(() => child.kill())
        return { child, url: await child.printed(/http:\S+/) }
      }

      test('duplicates write one row, which shows only with the outcome, across lease renewals', async () => {
        const [once, key, finish] = [onceWith({ lease: 900 }), randomUUID(), latch()]
        let renewals = 0
        once.subscribe(({ call }) => call === 'swap' && renewals++)
        const all = Promise.all(
          Array.from({ length: 10 }, () => once(key, {}, (operation) => transfer(operation).then(() => finish))),
        )
        await until('it has renewed', () => renewals > 1)
        expect(await rowsOf(key)).toBe(0)
        finish.open('done')
        expect([await all, await rowsOf(key)]).toEqual([Array(10).fill('done'), 1])
      })

      test.each([
        ['throws', () => Promise.reject(new Error('no'))],
        ['swallows an SQL error', ({ transaction }) => transaction.query('select 1/0').catch(() => 'done')],
        ['commits by itself', (operation) => operation.transaction.query('commit').catch(() => transfer(operation))],
        [
          'rolls back and goes on',
          (operation) => Promise.all([operation.transaction.query('rollback'), transfer(operation)]),
        ],
      ])('work that %s leaves nothing, and a retry runs', async (_name, then) => {
        const [once, key] = [onceWith(), randomUUID()]
        await expect(once(key, {}, (operation) => transfer(operation).then(() => then(operation)))).rejects.toThrow()
        expect([await rowsOf(key), await once(key, {}, transfer), await rowsOf(key)]).toEqual([0, 'done', 1])
      })

      test('savepoints work, and the client is dead afterwards', async () => {
        const [once, key] = [onceWith(), randomUUID()]
        let kept
        await once(key, {}, async (operation) => {
          kept = operation
          await operation.transaction.query('savepoint s')
          await operation.transaction.query('select 1/0').catch(() => operation.transaction.query('rollback to s'))
          return transfer(operation)
        })
        await expect(transfer(kept)).rejects.toThrow(/has ended/)
        expect(await rowsOf(key)).toBe(1)
      })

      test.each([
        ['was lost after it went through', (transaction) => transaction.commit(), 201, 1],
        [
          'went through, and was reported lost after the lease',
          (transaction) => transaction.commit().then(() => sleep(700)),
          201,
          1,
        ],
        ['never arrived', async () => {}, 503, 0],
      ])('the caller learns the truth of a commit that %s', async (_name, instead, status, rows) => {
        const begin = async () => {
          const transaction = await store.begin()
          return { ...transaction, commit: () => instead(transaction).then(() => Promise.reject(new Error('lost'))) }
        }
        const key = randomUUID()
        const { send } = guarded(
          { store: { ...store, begin }, transaction: true, lease: 600 },
          async (operation) => new Response(await transfer(operation), { status: 201 }),
        )
        expect([(await send(key)).status, await rowsOf(key)]).toEqual([status, rows])
      })

      test('a decline that was rolled back is not passed on as final', async () => {
        const declining = ({ transaction }) =>
          transaction.query('select 1/0').catch(() => new Response('declined', { status: 402 }))
        expect((await guarded({ store, transaction: true }, declining).send(randomUUID())).status).toBe(503)
      })

      test("a framework's own HTTP error rolls back too", async () => {
        const key = randomUUID()
        const guard = createGuard({ store, logger: silent, transaction: true })
        const handler = (req) => transfer(guard.operationOf(req)).then(() => Promise.reject(createError(404)))
        const server = await serve(idempotent(guard, { tenant: 'shop' }, handler))
        expect([(await post(server.url, key)).status, await rowsOf(key)]).toEqual([404, 0])
        await guard.close()
      })

      test('past its timeout the work is rolled back, and its late success is not passed on', async () => {
        const [key, finish] = [randomUUID(), latch()]
        const { send, info } = guarded({ store, transaction: true, timeout: 200 }, (operation) =>
          transfer(operation).then(() => finish),
        )
        const first = send(key)
        await until('it is released', async () => (await info(key)).state === 'released')
        finish.open(new Response('paid'))
        expect([(await first).status, await rowsOf(key)]).toEqual([503, 0])
      })

      test('after kill -9 a retry gets its answer with no operator', async () => {
        const [key, victim, survivor] = [randomUUID(), await startServer({ HANG: '1' }), await startServer()]
        post(victim.url, key).catch(() => {})
        await victim.child.printed(/written/)
        await victim.child.kill()
        expect([(await post(survivor.url, key)).status, await rowsOf(key)]).toEqual([201, 1])
      })

      test('an owner that was frozen past its lease cannot commit', async () => {
        const [key, frozen, other] = [randomUUID(), await startServer({ HANG: '1' }), await startServer()]
        const first = post(frozen.url, key)
        await frozen.child.printed(/written/)
        frozen.child.signal('SIGSTOP')
        expect((await post(other.url, key)).status).toBe(201)
        frozen.child.signal('SIGCONT')
        frozen.child.child.kill('SIGUSR2')
        expect([(await first).status, await rowsOf(key), (await post(frozen.url, key)).json.by]).toEqual([
          503,
          1,
          other.child.child.pid,
        ])
      })
    },
  )
}
