import { execFile } from 'node:child_process'
import { chownSync, realpathSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { promisify } from 'node:util'
import pg from 'pg'
import { freePort, Process, Server, scratchFolder, until } from './processes.js'
import { program } from './programs.js'
import { newDataFolder } from './templates.js'

/** PostgreSQL and PgBouncer refuse to run as root. */
const NOBODY = process.getuid?.() === 0 ? { uid: 65_534, gid: 65_534 } : undefined

function ownFolder(): string {
  const folder = scratchFolder()
  if (NOBODY) chownSync(folder, NOBODY.uid, NOBODY.gid)
  return folder
}

export async function sql<Row extends pg.QueryResultRow>(
  url: string,
  text: string,
  values?: unknown[],
): Promise<Row[]> {
  const client = new pg.Client(url).on('error', () => {})
  await client.connect()
  return (await client.query<Row>(text, values).finally(() => client.end())).rows
}

/** Runs a program that comes with the server, such as pg_dump. */
export async function postgresTool(tool: string, ...args: string[]): Promise<void> {
  await promisify(execFile)(join(dirname(realpathSync(program('postgres'))), tool), args)
}

/**
 * A new server, or a streaming standby of the one given. New servers are copies of one cluster, and share its system
 * identifier, unless they come from `'initdb'`.
 */
export async function startPostgres(
  settings: Record<string, string> = {},
  from?: Server | 'initdb',
  env: Record<string, string> = {},
): Promise<Server> {
  const [cwd, port] = [ownFolder(), await freePort()]
  const data = join(cwd, 'data')
  const standbyOf = from === 'initdb' ? undefined : from
  const [tool, ...args] = standbyOf
    ? ['pg_basebackup', '-d', standbyOf.url, '-R', '-c', 'fast', '--no-sync']
    : ['initdb', '-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-locale', '--no-sync']
  const server = realpathSync(program('postgres'))
  const fill = (): Promise<unknown> =>
    promisify(execFile)(join(dirname(server), `${tool}`), [...args, '-D', data], { cwd, ...NOBODY })
  await (from ? fill() : newDataFolder(server, data, fill))
  // A killed server leaves its shared memory behind, unless that is in files of its own.
  const all = {
    port,
    listen_addresses: '127.0.0.1',
    unix_socket_directories: '',
    dynamic_shared_memory_type: 'mmap',
    ...settings,
  }
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`
  return new Server(url, port, async () => {
    rmSync(join(data, 'postmaster.pid'), { force: true })
    const started = new Process(
      program('postgres'),
      ['-D', data, ...Object.entries(all).map(([name, value]) => `--${name}=${value}`)],
      { cwd, env, ...NOBODY },
    )
    await started.printed(/ready to accept/)
    return started
  }).start()
}

/** In transaction mode, with fewer server connections than its clients open. */
export async function startPgBouncer(behind: Server): Promise<Server> {
  const [cwd, port] = [ownFolder(), await freePort()]
  const settings = [
    'listen_addr = 127.0.0.1',
    `listen_port = ${port}`,
    'unix_socket_dir =',
    'auth_type = any',
    'pool_mode = transaction',
    'default_pool_size = 4',
  ]
  writeFileSync(
    join(cwd, 'pgbouncer.ini'),
    ['[databases]', `* = host=127.0.0.1 port=${behind.port} user=postgres`, '[pgbouncer]', ...settings].join('\n'),
  )
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`
  return new Server(url, port, async () => {
    const started = new Process(program('pgbouncer'), ['pgbouncer.ini'], { cwd, ...NOBODY })
    await until('PgBouncer answers', () => sql(url, 'select 1'))
    return started
  }).start()
}
