/** The newest version of each peer, which is what a newcomer's `npm install` gives. */
import { startReplicaSet } from '../../harness/mongodb.js'
import { startMysql } from '../../harness/mysql.js'
import { startPostgres } from '../../harness/postgres.js'
import { startRedis } from '../../harness/redis.js'
import { MANIFEST, type Project } from './project.js'

/** What `frameworks.js` needs besides. */
const COMPANIONS = [
  '@hono/node-server',
  '@koa/router',
  '@nestjs/platform-express',
  '@nestjs/platform-fastify',
  'reflect-metadata',
]

/** npm refuses the install if a peer has a new major version. Try that one here, and then widen its range. */
export async function checkNewestPeers(project: Project, tarball: string): Promise<void> {
  const newest = [...Object.keys(MANIFEST.peerDependencies), ...COMPANIONS].map((name) => `${name}@latest`)
  project.run('npm', 'install', '--ignore-scripts', '--strict-peer-deps', tarball, ...newest)
  project.run('node', 'frameworks.js')

  await checkPostgresAndRedis(project)
  const mysql = await startMysql('mysql')
  project.run('node', 'server-suite.js', mysql.url)
  await mysql.process.kill()
  const mongodb = await startReplicaSet(1)
  project.run('node', 'server-suite.js', mongodb.url)
  await Promise.all(mongodb.servers.map((server) => server.process.kill()))
}

/** A program may well have these already, for its own use. */
export async function checkOldestDrivers(project: Project, tarball: string): Promise<void> {
  project.run('npm', 'install', '--strict-peer-deps', tarball, 'pg@8.11.0', '@redis/client@5.0.0')
  await checkPostgresAndRedis(project)
}

async function checkPostgresAndRedis(project: Project): Promise<void> {
  for (const start of [startPostgres, startRedis]) {
    const server = await start()
    project.run('node', 'server-suite.js', server.url)
    await server.process.kill()
  }
}
