/** Servers as hosted services set them up, and their older versions. */
import { once } from 'node:events'
import { chownSync, readFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { createServer as createTlsServer } from 'node:tls'
import pg from 'pg'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { makeCertificates } from '../../harness/certificates.js'
import { findCondaProgram } from '../../harness/conda.js'
import { startLink } from '../../harness/link.js'
import { sql, startPgBouncer, startPostgres } from '../../harness/postgres.js'
import { cleanUp, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { clusterIsUp, redis, startRedis } from '../../harness/redis.js'
import { initStore } from '../../harness/stores.js'
import { openStore } from '../../src/index.js'
import { storeSuite } from '../../src/stores/kit/suite.js'
import { openPostgres } from '../../src/stores/postgres/index.js'
import { silent } from '../support/http.js'
import { LONG } from '../support/long.js'
import { opened, row } from '../support/stores.js'

afterAll(cleanUp)

async function passSuite(store) {
  for (const { name, run } of storeSuite) {
    if (!/any size/.test(name)) await run(store).catch((cause) => Promise.reject(new Error(name, { cause })))
  }
}

async function portOf(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => void server.close())
  return server.address().port
}

function joined(near, port, change = (data) => data) {
  const far = connect(port, '127.0.0.1')
  near.pipe(far)
  far.on('data', (data) => near.write(change(data)))
  for (const socket of [near, far]) socket.on('error', () => {}).on('close', () => [near.destroy(), far.destroy()])
}

describe.skipIf(!has('postgres', 'pgbouncer', 'openssl'))('PostgreSQL', () => {
  let server
  let url: string
  let certificates
  beforeAll(async () => {
    certificates = makeCertificates()
    if (process.getuid() === 0) chownSync(certificates.key, 65_534, 65_534)
    const tls = { ssl: 'on', ssl_cert_file: certificates.cert, ssl_key_file: certificates.key }
    server = await startPostgres({ fsync: 'off', default_transaction_isolation: 'serializable', ...tls })
    url = `${server.url}?durability=vouched`
    await initStore(url)
  })

  test('a server that reports fsync = off is taken at your word', async () => {
    await expect(openStore(server.url)).rejects.toThrow(/fsync = off.*durability=vouched/)
    await expect(openStore(`${server.url}?durability=yes`)).rejects.toThrow(/write check or vouched/)
    expect((await (await opened(url)).insert(row('vouched'))).written).toBe(true)
  })

  test.each(['directly', 'behind PgBouncer'])(
    'with serializable as the default, rivals get no fault, %s',
    async (how) => {
      const through = how === 'directly' ? url : `${(await startPgBouncer(server)).url}?durability=vouched`
      const stores = [await opened(through), await opened(through), await opened(through)]
      async function race(key) {
        const claims = await Promise.all(stores.map((store) => store.insert(row(key))))
        const swaps = await Promise.all(stores.map((store, at) => store.swap(row(key, { revision: 2 + at }), 1)))
        return [...claims, ...swaps].filter(({ written }) => written).length
      }
      const lanes = Array.from({ length: 8 }, async (_, lane) => {
        const wins = []
        for (let round = 0; round < 15; round++) wins.push(await race(`${how} ${lane} ${round}`))
        return wins
      })
      expect(new Set((await Promise.all(lanes)).flat())).toEqual(new Set([2]))
    },
  )

  test("the application's type parsers and bytea_output change nothing", LONG, async () => {
    const types = { getTypeParser: () => String }
    const pool = new pg.Pool({ connectionString: server.url, types, options: '-c bytea_output=escape' })
    const store = await openPostgres(pool, { durability: 'vouched', logger: silent })
    onTestFinished(() => store.close().then(() => pool.end()))
    await passSuite(store)
    await store.insert(row('parsed'))
    const transaction = await store.begin()
    const lost = await transaction.swap(row('parsed', { revision: 3 }), 2)
    await transaction.rollback()
    expect(lost).toMatchObject({ written: false, row: { open: false, body: Buffer.of(1) } })
  })

  test('a private CA is asked for by name, and is then trusted', async () => {
    const named = url.replace('127.0.0.1', 'localhost')
    await expect(openStore(`${named}&sslmode=require`)).rejects.toThrow(/sslmode=verify-full&sslrootcert=/)
    const store = await opened(`${named}&sslmode=verify-full&sslrootcert=${certificates.ca}`)
    expect((await store.insert(row('over TLS'))).written).toBe(true)
    const byAddress = `${url}&sslrootcert=${certificates.ca}`
    await expect(openStore(`${byAddress.replace('127.0.0.1', '127.1')}&sslmode=verify-full`)).rejects.toThrow(
      /verify-ca/,
    )
    await opened(`${byAddress}&uselibpqcompat=true&sslmode=verify-ca`)
  })

  test('a role that lacks a right is told what to grant, and that is enough', async () => {
    await sql(server.url, 'create role app login')
    await sql(server.url, 'create database locked')
    const asOwner = url.replace('/postgres?', '/locked?')
    const asApp = asOwner.replace('postgres@', 'app@')
    await expect(openStore(asApp, { create: true })).rejects.toThrow(/grant usage, create on schema.*unavez migrations/)
    await initStore(asOwner)
    await sql(asOwner, 'grant select on unavez_keys, unavez_migrations to app')
    const { message } = await openStore(asApp).catch((error) => error)
    await sql(asOwner, message.split('run: ')[1].replaceAll('ROLE', 'app').replace('SCHEMA', 'public'))
    const store = await opened(asApp)
    expect((await store.insert(row('k', { lookups: [1, 2], lifetime: 0 }))).written).toBe(true)
    expect(await store.purge(10)).toBe(1)
  })
})

describe.skipIf(!has('redis-server', 'openssl'))('Redis', () => {
  const oldest = findCondaProgram('redis6', 'redis-server')

  test.skipIf(!oldest)(
    '6.2 passes the suite, and a store follows its address when the primary is demoted',
    async () => {
      const [first, second] = [await startRedis({}, {}, oldest), await startRedis({}, {}, oldest)]
      let primary = first
      const address = await startLink(() => primary.port)
      onTestFinished(() => address.close())
      await redis(second.url, 'REPLICAOF', '127.0.0.1', `${first.port}`)
      await until('it has synced', async () => /link_status:up/.test(await redis(second.url, 'INFO', 'replication')))
      const store = await opened(`redis://127.0.0.1:${address.port}`, { create: true })
      await passSuite(store)

      await redis(first.url, 'FAILOVER')
      await until('it is demoted', async () => /link_status:up/.test(await redis(first.url, 'INFO', 'replication')))
      primary = second
      await until('it serves again', () => store.insert(row('after')), 10_000)
      expect((await store.get(row('after'))).row).toBeDefined()
    },
  )

  test('rediss:// sends its name, trusts a private CA and shows a certificate, after redis:// in one process', async () => {
    const server = await startRedis()
    const { ca, cert, key } = makeCertificates()
    const [authority, own, secret] = [ca, cert, key].map((file) => readFileSync(file))
    const front = createTlsServer({ ca: authority, cert: own, key: secret, requestCert: true }, (near) =>
      near.servername === 'localhost' ? joined(near, server.port) : near.destroy(),
    )
    const url = `rediss://localhost:${await portOf(front)}`
    await (await opened(server.url, { create: true })).insert(row('k'))
    await expect(openStore(url)).rejects.toThrow(/put ca=FILE/)
    await expect(openStore(`${url}?ca=${ca}`)).rejects.toThrow(/put cert=FILE&key=FILE/)
    await expect(openStore(`${server.url}?ca=${ca}`)).rejects.toThrow(/write rediss:/)
    expect((await (await opened(`${url}?ca=${ca}&cert=${cert}&key=${key}`)).get(row('k'))).row).toBeDefined()
    expect((await (await opened(server.url)).get(row('k'))).row).toBeDefined()
  })

  /** A single address that checks hash slots as a cluster does, calls itself standalone, and shows no settings. */
  async function shardingService() {
    const server = await startRedis({ 'cluster-enabled': 'yes' })
    await redis(server.url, 'CLUSTER', 'ADDSLOTSRANGE', '0', '16383')
    await clusterIsUp([server])
    const disguise = (data) => {
      const text = data.toString('latin1').replace('mode\r\n$7\r\ncluster', 'mode\r\n$10\r\nstandalone')
      return Buffer.from(text.replace(/\*2\r\n\$11\r\nappendfsync\r\n\$6\r\nalways\r\n/, '*0\r\n'), 'latin1')
    }
    return `redis://127.0.0.1:${await portOf(createServer({ noDelay: true }, (near) => joined(near, server.port, disguise)))}`
  }

  test(
    'a service that shards behind one address, and shows no settings, passes the suite once vouched for',
    LONG,
    async () => {
      const url = await shardingService()
      await expect(openStore(url)).rejects.toThrow(/gives nothing.*durability=vouched/)
      await passSuite(await opened(`${url}?durability=vouched`, { create: true }))
    },
  )
})
