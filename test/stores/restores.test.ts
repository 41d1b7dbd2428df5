/** A restore that no process lives through shows in the store's origin. A failover that one lives through is no restore. */
import { setTimeout as sleep } from 'node:timers/promises'
import { afterEach, describe, expect, onTestFinished, test } from 'vitest'
import { startLink } from '../../harness/link.js'
import { dump } from '../../harness/losses.js'
import { sql, startPostgres } from '../../harness/postgres.js'
import { cleanUp, until } from '../../harness/processes.js'
import { initStore, isInstalled, startStore } from '../../harness/stores.js'
import { post, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG } from '../support/long.js'
import { queuePayouts, startPayouts } from '../support/payouts.js'
import { acceptLoss, opened, readinessOf, row } from '../support/stores.js'

afterEach(cleanUp)

async function payAll(url, bank, count) {
  const service = await startPayouts(url, bank)
  await service.reaches('completed', count)
  await service.stop()
}

for (const kind of ['postgres', 'mysql', 'mongodb']) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: a dump that is restored while no process runs pays none of its 50 queued payouts again`,
    { ...LONG, timeout: 120_000 },
    async () => {
      const started = await startStore(kind)
      const bank = await queuePayouts(started.url, 50)
      const restore = await dump(started)
      await payAll(started.url, bank, 50)
      const url = await restore()

      const service = await startPayouts(url, bank)
      expect({
        retry: await service.payOut('payout-0', {}).catch(({ code }) => code),
        stopped: (await service.store.status()).stopped,
      }).toMatchObject({
        retry: 'IDEMPOTENCY_STORE_UNAVAILABLE',
        stopped: { cause: 'lost-writes', detail: expect.stringContaining('restored') },
      })
      expect((await acceptLoss(url)).stdout).toContain('puts 50 unfinished operations in doubt')
      await service.reaches('unknown', 50)
      expect(bank.paid.length).toBe(50)
    },
  )
}

describe.skipIf(!isInstalled('postgres'))('PostgreSQL', LONG, () => {
  const stopOf = async (url) => (await (await opened(url)).status()).stopped

  test('a restart and VACUUM FULL stop nothing', async () => {
    const { url, servers } = await startStore('postgres')
    await sql(url, 'vacuum full')
    await servers[0].process.kill()
    await servers[0].start()
    expect(await stopOf(url)).toBeUndefined()
  })

  test('a store with no origin, as earlier versions left it, adopts its present one', async () => {
    const started = await startStore('postgres')
    const forget = "body = convert_to((convert_from(body, 'utf8')::jsonb - 'origin')::text, 'utf8')"
    await sql(started.url, `update unavez_keys set ${forget} where position('state' in key) = 1`)
    await (await dump(started))()
    const adopted = await initStore(started.url).then(() => unavez(['store', 'status', '--store', started.url]))
    await (await dump(started))()
    expect({ adopted: adopted.code, restored: (await stopOf(started.url))?.cause }).toEqual({
      adopted: 0,
      restored: 'lost-writes',
    })
  })

  /** A store behind an address that follows the primary, whose commits wait for its standby. */
  async function withStandby() {
    const primary = await startPostgres()
    const standby = await startPostgres({}, primary)
    await sql(primary.url, "alter system set synchronous_standby_names = '*'")
    await sql(primary.url, 'select pg_reload_conf()')
    const isSynchronous = "select from pg_stat_replication where sync_state = 'sync'"
    await until('the standby is synchronous', async () => (await sql(primary.url, isSynchronous)).length)
    let serving = primary
    const address = await startLink(() => serving.port)
    onTestFinished(() => address.close())
    const url = `postgres://postgres@127.0.0.1:${address.port}/postgres`
    await initStore(url)
    async function failOver() {
      await primary.process.kill()
      await sql(standby.url, 'select pg_promote()')
      serving = standby
    }
    return { url, failOver }
  }

  test('a failover that a running process vouches for stops nothing, not even a process that opens first', async () => {
    const [{ url, failOver }, upstream, errors] = [await withStandby(), await startUpstream(), []]
    const running = await startGateway(upstream.url, ['--store', url])
    await post(running.url, 'paid')
    running.process.signal('SIGSTOP')
    await failOver()
    const opening = opened(url, { logger: { ...silent, error: (fault) => errors.push(fault) } })
    const hasLooked = "select from pg_stat_activity where query like '%pg_walfile_name%' and pid <> pg_backend_pid()"
    await until('the newcomer has seen the new origin', async () => (await sql(url, hasLooked)).length)
    running.process.signal('SIGCONT')
    expect({ written: (await (await opening).insert(row('k'))).written, errors }).toEqual({ written: true, errors: [] })
    expect((await post(running.url, 'paid')).replayed).toBe(true)
  })

  test('a failover that no process lives through stops the store', async () => {
    const { url, failOver } = await withStandby()
    await failOver()
    expect(await stopOf(url)).toMatchObject({ cause: 'lost-writes' })
  })

  test.each(['before', 'after'])('a frozen process does not vouch for a dump from %s others went on', async (when) => {
    const [started, upstream] = [await startStore('postgres'), await startUpstream()]
    const frozen = await startGateway(upstream.url, ['--store', started.url, '--admin-port', '0'])
    frozen.process.signal('SIGSTOP')
    const early = when === 'before' && (await dump(started))
    await sleep(6000)
    const other = await startGateway(upstream.url, ['--store', started.url])
    const restore = early || (await dump(started))
    await post(other.url, 'paid')
    await other.process.terminate()
    await restore()
    frozen.process.signal('SIGCONT')
    await post(frozen.url, 'paid')
    expect(upstream.runs('paid')).toBe(1)
    await until('it has stopped', async () => (await readinessOf(frozen)) === 'store-lost-writes')
  })
})
