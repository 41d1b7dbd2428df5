import { execFile } from 'node:child_process'
import { randomInt } from 'node:crypto'
import { rmSync } from 'node:fs'
import { userInfo } from 'node:os'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { createConnection } from 'mysql2/promise'
import { condaProgram } from './conda.js'
import { freePort, Process, Server, scratchFolder, until } from './processes.js'
import { program } from './programs.js'
import { newDataFolder } from './templates.js'

type MysqlKind = 'mysql' | 'mariadb'

/** A user that `read_only` binds, with the grants that the manual names. */
const APP = "app@'127.0.0.1'"
const GRANTS = 'select, insert, update, delete, create'

// biome-ignore lint/suspicious/noExplicitAny: rows of any statement
export async function mysql(url: string, text: string, values?: unknown[]): Promise<any[]> {
  const connection = await createConnection({ uri: url, multipleStatements: true, allowPublicKeyRetrieval: true })
  connection.on('error', () => {})
  return (await connection.query(text, values).finally(() => connection.destroy()))[0] as never
}

/** Durable, unless `settings` say otherwise. It has an empty database, and neither root nor app needs a password. */
export async function startMysql(
  kind: MysqlKind,
  settings: Record<string, string> = {},
  env: Record<string, string> = {},
): Promise<Server> {
  const [cwd, port] = [scratchFolder(), await freePort()]
  const server = kind === 'mysql' ? condaProgram('mysql', 'mysqld', 'mysql-server') : program('mariadbd')
  const small = [
    '--no-defaults',
    `--user=${userInfo().username}`,
    `--datadir=${join(cwd, 'data')}`,
    '--performance-schema=off',
    '--innodb-use-native-aio=off',
  ]
  const [tool, ...args] =
    kind === 'mysql'
      ? [server, ...small, '--initialize-insecure', '--innodb-flush-method=nosync', '--innodb-doublewrite=off']
      : [
          program('mariadb-install-db'),
          ...small,
          '--auth-root-authentication-method=normal',
          '--skip-test-db',
          '--force',
        ]
  await newDataFolder(server, join(cwd, 'data'), () => promisify(execFile)(`${tool}`, args, { cwd }))
  // This file has MySQL's own id, which a replica must not share. The server makes a new one.
  rmSync(join(cwd, 'data', 'auto.cnf'), { force: true })
  const all = {
    port,
    'bind-address': '127.0.0.1',
    socket: join(cwd, 'socket'),
    'server-id': randomInt(1, 2 ** 31),
    ...(kind === 'mysql' && { mysqlx: 'off' }),
    ...settings,
  }
  const root = `mysql://root@127.0.0.1:${port}/`
  const launch = async (): Promise<Process> => {
    const flags = Object.entries(all).map(([name, value]) => `--${name}=${value}`)
    const started = new Process(server, [...small, ...flags], { cwd, env })
    await started.printed(/ready for connections/)
    return started
  }
  const started = await new Server(`${root}payments`, port, launch, join(cwd, 'data')).start()
  await mysql(
    root,
    `set sql_log_bin = 0; create database payments; create user ${APP}; grant ${GRANTS} on payments.* to ${APP}`,
  )
  return started
}

/** From Debian's package galera-4. */
export const GALERA_LIBRARY = '/usr/lib/galera/libgalera_smm.so'

/** A MariaDB that is a Galera cluster of one. */
export async function startGalera(): Promise<Server> {
  const [group, transfer] = [await freePort(), await freePort()]
  return startMysql('mariadb', {
    'wsrep-on': 'on',
    'wsrep-provider': GALERA_LIBRARY,
    'wsrep-cluster-address': 'gcomm://',
    'wsrep-node-address': `127.0.0.1:${group}`,
    'wsrep-provider-options': `gmcast.listen_addr=tcp://127.0.0.1:${group};ist.recv_addr=127.0.0.1:${transfer};gcache.size=8M`,
    'binlog-format': 'row',
  })
}

/** For servers whose commits wait for a replica, and that take no writes until they are made the primary. */
export const REPLICATED = {
  'gtid-mode': 'on',
  'enforce-gtid-consistency': 'on',
  'read-only': 'on',
  'plugin-load': 'semisync_source.so;semisync_replica.so',
  'rpl-semi-sync-source-timeout': '4294967295',
  'rpl-semi-sync-replica-enabled': 'on',
}

export async function follow(replica: Server, primary: Server): Promise<void> {
  const source = `source_host = '127.0.0.1', source_port = ${primary.port}, source_user = 'root', source_auto_position = 1`
  await mysql(replica.url, `change replication source to ${source}, source_connect_retry = 1; start replica`)
}

/** It first applies all that it has received, as a failover manager would have it do. */
export async function promote(server: Server): Promise<void> {
  await mysql(server.url, 'stop replica io_thread')
  await until(
    'the replica has applied its log',
    async () => {
      const [status] = await mysql(server.url, 'show replica status')
      return !status || /has read all relay log/.test(status.Replica_SQL_Running_State)
    },
    120_000,
  )
  await mysql(
    server.url,
    'stop replica; reset replica all; set global rpl_semi_sync_source_enabled = on, read_only = off',
  )
}
