/** The ways in which a store forgets, done to it from outside while it is in use. */
import { cpSync, renameSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import Database from 'better-sqlite3'
import { inMongodb } from './mongodb.js'
import { mysql } from './mysql.js'
import { postgresTool, sql } from './postgres.js'
import { scratchFolder } from './processes.js'
import { clusterIsUp, redis } from './redis.js'
import type { StartedStore } from './stores.js'

const fileOf = (url: string): string => url.slice('sqlite:'.length)
const asRoot = (url: string): string => url.replace('app@', 'root@')

export async function emptyStore({ url, servers }: StartedStore): Promise<void> {
  if (url.startsWith('sqlite:')) rmSync(fileOf(url))
  else if (url.startsWith('postgres:')) await sql(url, 'truncate unavez_keys')
  else if (url.startsWith('mysql:')) await mysql(asRoot(url), 'truncate unavez_keys')
  else if (url.startsWith('mongodb:')) await inMongodb(url, (db) => db.collection('unavez_keys').deleteMany())
  else await Promise.all(servers.map((server) => redis(server.url, 'FLUSHALL')))
}

/** Takes a backup, and returns what restores it. */
export async function backUp({ url, servers }: StartedStore): Promise<() => Promise<void>> {
  const folder = scratchFolder()
  if (url.startsWith('sqlite:')) {
    const [db, copy] = [new Database(fileOf(url)), join(folder, 'copy.db')]
    await db.backup(copy).finally(() => db.close())
    return async () => renameSync(copy, fileOf(url))
  }
  if (url.startsWith('postgres:')) {
    await sql(url, 'create table backup as table unavez_keys')
    return async () =>
      void (await sql(url, 'truncate unavez_keys; insert into unavez_keys table backup; drop table backup'))
  }
  if (url.startsWith('mysql:')) {
    await mysql(asRoot(url), 'create table backup like unavez_keys; insert into backup select * from unavez_keys')
    return async () =>
      void (await mysql(asRoot(url), 'rename table unavez_keys to lost, backup to unavez_keys; drop table lost'))
  }
  if (url.startsWith('mongodb:')) {
    const documents = await inMongodb(url, (db) => db.collection('unavez_keys').find().toArray())
    return () =>
      inMongodb(url, (db) =>
        db.client.withSession((session) =>
          session.withTransaction(async () => {
            await db.collection('unavez_keys').deleteMany({}, { session })
            await db.collection('unavez_keys').insertMany(documents, { session })
          }),
        ),
      )
  }
  const logs = servers.map(({ folder: data, port }) => ({ log: `${data}/appendonlydir`, copy: `${folder}/${port}` }))
  for (const { log, copy } of logs) cpSync(log, copy, { recursive: true })
  return async () => {
    await Promise.all(servers.map((server) => server.process.kill()))
    for (const { log, copy } of logs) {
      rmSync(log, { recursive: true })
      renameSync(copy, log)
    }
    await Promise.all(servers.map((server) => server.start()))
    if (servers.length > 1) await clusterIsUp(servers)
  }
}

/**
 * Takes a logical dump, and returns what restores it as the server's own tools would, and gives the restored store's URL.
 * On PostgreSQL, `meanwhile` runs when the tables are there and still empty.
 */
export async function dump({ url }: StartedStore): Promise<(meanwhile?: () => Promise<unknown>) => Promise<string>> {
  if (url.startsWith('postgres:')) {
    const file = join(scratchFolder(), 'store.dump')
    await postgresTool('pg_dump', '--format=custom', '--file', file, url)
    return async (meanwhile) => {
      const restore = (...flags: string[]): Promise<void> => postgresTool('pg_restore', ...flags, '--dbname', url, file)
      await restore('--clean', '--section=pre-data')
      await meanwhile?.()
      await restore('--section=data', '--section=post-data')
      return url
    }
  }
  if (url.startsWith('mysql:')) {
    await mysql(asRoot(url), 'create database restored')
    for (const row of await mysql(asRoot(url), 'show tables')) {
      const [table] = Object.values(row)
      await mysql(
        asRoot(url),
        `create table restored.${table} like ${table}; insert into restored.${table} table ${table}`,
      )
    }
    return async () => asRoot(url).replace(/\w+$/, 'restored')
  }
  const [documents, indexes] = await inMongodb(url, (db) =>
    Promise.all([db.collection('unavez_keys').find().toArray(), db.collection('unavez_keys').indexes()]),
  )
  return () =>
    inMongodb(url, async (db) => {
      await db.dropCollection('unavez_keys')
      await db.collection('unavez_keys').insertMany(documents)
      await db.command({ createIndexes: 'unavez_keys', indexes })
      return url
    })
}
